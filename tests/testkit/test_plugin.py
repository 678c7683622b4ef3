USERS_TESTS = """
import kvcheck, kvengine, pytest

def test_fixtures(tiny_model, tiny_model_path):
    assert tiny_model("gemma3", window=4) is tiny_model("gemma3", window=4)
    path = tiny_model_path("gemma3", window=4)
    assert path == tiny_model_path("gemma3", window=4) != tiny_model_path("gemma3")
    assert kvengine.Model.load(path).fingerprint == tiny_model("gemma3", window=4).fingerprint
    assert (tiny_model_path("mamba2", format="hf") / "config.json").is_file()

def test_sound_engine():
    kvcheck.check("engine", "llama", examples=3)

class Forgetful(kvcheck.EngineTarget):
    def open(self, model, options):
        session = super().open(model, options)
        session.seq_cp = lambda *arguments: None
        return session

def test_faulty_engine():
    kvcheck.check(Forgetful(), "llama")
"""


def test_the_plugin_works_in_another_project_under_xdist(pytester):
    pytester.makepyfile(USERS_TESTS)
    result = pytester.runpytest_subprocess("-n", "2")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*CheckFailed: *", "*seq_cp*<- fails", '*{"op": "seq_cp"*'])
