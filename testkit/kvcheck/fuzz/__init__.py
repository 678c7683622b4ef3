"""From drawn bytes to findings. A case passes through these modules in this order.

draw     strategies; maker, with dice, moves and workloads
run      runner; for another process, worker, wire and serve
judge    run, with logits, oracles, self_replay, baseline and coverage
search   search, with its options and results; patterns and known; shrink; findings; bluntness
"""
