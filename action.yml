name: kvcheck
description: Builds an engine before and after a change, and fails on the faults of its caches that are new.
inputs:
  target:
    description: A name from `kvcheck targets`.
    default: llama.cpp
  arguments:
    description: More arguments of `kvcheck run`, with spaces between them.
    default: ""
  baseline:
    description: The commit, branch or tag to compare with. Without one, every fault that is not known fails the job.
    default: ${{ github.event.pull_request.base.sha }}
  shard:
    description: This job's share of the cases, such as 2/4.
    default: 1/1
  build:
    description: The command that builds the engine in a checkout, if CMake's or pip's usual one will not do.
    default: ""
runs:
  using: composite
  steps:
    - uses: actions/checkout@v4
      with: {path: new, persist-credentials: false}
    - if: inputs.baseline
      uses: actions/checkout@v4
      with: {path: old, persist-credentials: false, ref: "${{ inputs.baseline }}"}
    - uses: actions/setup-python@v5
      with: {python-version: "3.12"}
    - id: run
      shell: bash
      env:
        TARGET: ${{ inputs.target }}
        ARGUMENTS: ${{ inputs.arguments }}
        BASELINE: ${{ inputs.baseline }}
        SHARD: ${{ inputs.shard }}
        BUILD: ${{ inputs.build }}
      run: '"$GITHUB_ACTION_PATH/ci/action"'
    - if: always() && steps.run.outputs.artifact
      uses: actions/upload-artifact@v4
      with: {name: "${{ steps.run.outputs.artifact }}", path: kvcheck-findings, if-no-files-found: ignore}
