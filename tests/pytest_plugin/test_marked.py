import pytest

from tests.stage import KEY
from tine.pytest_plugin.marked import file_name

TESTS = """
import asyncio, datetime, pytest, httpx

@pytest.fixture
def key():
    return os.environ["OPENAI_API_KEY"]

@pytest.mark.tine
@pytest.mark.parametrize("word", ["a/b" * 100, "A/B" * 100])
def test_refund(word, key, tmp_path):
    print(ask(f"{word} at {datetime.datetime.now()} in {tmp_path}"))
    (tmp_path / "note").write_text(post("/pay", 1, authorization=key))
    assert "nonce" in (tmp_path / "note").read_text()
    open("ledger.txt", "a").write("paid")

@pytest.mark.tine
@pytest.mark.asyncio
async def test_async():
    async with httpx.AsyncClient() as client:
        answers = await asyncio.gather(*(client.get(f"{STAGE}/{n}") for n in range(3)))
    assert [answer.json()["path"] for answer in answers] == ["/0", "/1", "/2"]

def test_unmarked(tmp_path):
    (tmp_path / "real").write_text("real")
    assert os.path.getsize(tmp_path / "real") == 4
"""


@pytest.fixture
def recorded(project):
    project.write(TESTS, "test_agent.py")
    project.pytest("--tine-record")
    project.stage.hits.clear()
    return list(project.folder.glob("recordings/test_agent/*.tine"))


def test_it_replays_with_no_key(project, recorded, monkeypatch):
    assert len(recorded) == 3 and project.repo.log() == []
    assert not any(KEY in project.tine("show", file, "--json", "--step", 2).stdout for file in recorded)
    monkeypatch.delenv("OPENAI_API_KEY")
    assert all("4 passed" in project.pytest(*flags) for flags in (["-s"], ["-n2"]))
    assert project.stage.hits == [] and (project / "ledger.txt").read_text() == "paid" * 2


def test_a_change_fails_and_nothing_goes_live(project, recorded):
    project.edit('post("/pay", 1', 'post("/pay", 2', "test_agent.py")
    project.edit('"/2"]', '"/9"]', "test_agent.py")
    shown = project.pytest(code=1)
    assert (
        "diverged at step 2" in shown
        and "[-1-]{+2+}" in shown
        and "'/2' != '/9'" in shown
        and "3 failed, 1 passed" in shown
    )
    for file in recorded:
        file.unlink()
    assert project.pytest(code=1).count("there is no recording") >= 3 and project.stage.hits == []


def test_a_test_that_swallows_the_divergence_still_fails(project):
    project.write(
        "import pytest\n@pytest.mark.tine\ndef test_it():\n    try: get('/a')\n    except BaseException: pass",
        "test_agent.py",
    )
    project.pytest("--tine-record")
    project.edit(
        "get('/a')\n    except BaseException: pass",
        "get('/b')\n    except BaseException: post('/pay', 1)",
        "test_agent.py",
    )
    assert "diverged at step 1" in project.pytest(code=1) and [hit.path for hit in project.stage.hits] == ["/a"]


def test_unused_it_loads_nothing(project):
    code = "def test_it(): assert {m for m in sys.modules if m.startswith('tine.')} == {'tine.errors', 'tine.version', 'tine.start_up', 'tine.pytest_plugin'}"
    project.write(code, "test_agent.py")
    project.pytest()


def test_names():
    assert file_name("test_refund") == "test_refund.tine"
    assert len({file_name(name).lower() for name in ("t[a/b]", "t[a-b]", "t[A/b]")}) == 3
    assert len(file_name("../" * 200)) < 100


def test_a_failure_keeps_the_earlier_recording_and_a_skip_has_one(project):
    code = """
import pytest, unittest
pytestmark = pytest.mark.tine
class Case(unittest.TestCase):
    def test_it(self): self.assertIn("nonce", get("/a"))
def test_skipping(): pytest.skip()
"""
    project.write(code, "test_agent.py")
    project.pytest("--tine-record")
    project.stage.routes["/a"] = lambda handler, _: handler.reply({})
    project.pytest("--tine-record", code=1)
    assert "1 passed, 1 skipped" in project.pytest()


def test_the_summary_gives_the_reasons_for_equivalent(project):
    code = """
import ctypes, pytest
pytestmark = pytest.mark.tine
def test_plain(): get("/a")
def test_native():
    print("hello")
    ctypes.CDLL(None), get("/b")
"""
    project.write(code, "test_agent.py")
    project.pytest("--tine-record")
    reason = "test_agent.py::test_native: not compared: native code (libc)"
    shown = project.pytest("-n1")
    assert "tine: 1 exact, 1 equivalent; confined: " in shown and reason in shown
    project.edit("hello", "goodbye", "test_agent.py")
    shown = project.pytest()
    assert reason in shown and "test_native: what it prints differs" in shown


@pytest.mark.parametrize(
    ("new", "told"),
    [
        ("pass", "diverged at step 1"),
        ("get('/a'), get('/a')", "diverged at step 2"),
        ("get('/a'), random.random()", "asked for a random number"),
        ("get('/a'), ctypes.CDLL(None)", "native code"),
        ("get('/a'), tine.outcome('other')", "ended differently"),
    ],
)
def test_a_change_in_what_is_printed_hides_no_other(project, new, told):
    code = "import ctypes, pytest, random, tine\n@pytest.mark.tine\ndef test_it(): print(1); get('/a')"
    project.write(code, "test_agent.py")
    project.pytest("--tine-record")
    project.edit("print(1); get('/a')", f"print(2); {new}", "test_agent.py")
    assert told in project.pytest(code=1)
