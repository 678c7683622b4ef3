"""What is handed to a maintainer, and to the page of a CI job."""

import json
from pathlib import Path

from markdown_it import MarkdownIt

import kvcheck
from tests.testkit.adapters import Faulty

DECODE = {"op": "decode", "tokens": {"0": [1, 2, 3], "1": [4, 5, 6]}}


class RaisesMarkup(Faulty):
    version = "<b>1</b> | [a](b) *c*"

    def damage(self, session):
        def clear():
            raise RuntimeError(f"```\n<script>x</script> in {Path(__file__)} and C:\\Users\\me\\engine.py")

        session.clear = clear


class MixesSequences(Faulty):
    def damage(self, session):
        session.seq_rm = lambda *_: session.seq_cp(0, 1, None, None)


def issue_for(command, target, *ops, options=""):
    Path("case.json").write_text(json.dumps({"arch": "llama", "ops": [DECODE, *ops]}))
    done = command(f"replay case.json --target {__name__}:{target} --in-process --summary summary.md {options}")
    assert done.exit_code == 1
    [path] = Path().glob("kvcheck-findings/*/issue.md")
    return path.read_text(encoding="utf-8")


def test_an_issue_has_its_parts_and_no_local_path(command, tmp_path):
    kvcheck.tiny_model("llama").save("my model.gguf")
    text = issue_for(command, "RaisesMarkup", {"op": "clear"}, options="--model 'my model.gguf'")
    headings = [line[3:] for line in text.splitlines() if line.startswith("## ")]
    assert headings == ["Steps", "Expected", "Got", "Cause", "To reproduce"]
    assert ("test_issue_texts.py" in text, "my model.gguf" in text, "security" in text) == (True, True, False)
    assert [place for place in (str(tmp_path), str(Path(__file__).parent), "Users") if place in text] == []


def test_an_engines_words_stay_text(command):
    for text in (issue_for(command, "RaisesMarkup", {"op": "clear"}), Path("summary.md").read_text(encoding="utf-8")):
        page = MarkdownIt().render(text)
        assert [tag for tag in ("<script", "<b>", "<a ", "<em>") if tag in page] == []
        assert "&lt;script&gt;" in page


def test_one_sequence_with_anothers_tokens_goes_to_the_security_channel(command):
    assert "private security channel" in issue_for(command, "MixesSequences", {"op": "seq_rm", "seq": 1, "p0": 50})
