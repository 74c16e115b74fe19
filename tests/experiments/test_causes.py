import random

import pytest

import tine
from tine.experiments import fuzz
from tine.experiments.blame import Search
from tine.experiments.fuzz import read_variants


def test_fuzz_is_seeded_and_does_nothing_real(project, shopkeeper):
    run = shopkeeper()
    first, again, other = (tine.fuzz(run, 3, trials=6, seed=seed) for seed in (1, 1, 2))
    values = [[variant.value for variant in result.variants] for result in (first, again, other)]
    assert values[0] == values[1] != values[2] and again.spent.reused == 6
    assert sum(tally.count for tally in first.outcomes) == 6 and {hit.kind for hit in project.stage.hits} == {"model"}


def test_fuzz_makes_a_call_fail(project, shopkeeper):
    result = tine.fuzz(shopkeeper(), 2, trials=12, seed=3)
    failed = [variant for variant in result.variants if variant.mutation == "failure"]
    assert failed and result.flips == failed and "503" in failed[0].result.rerun.outcome.exception


def test_a_flip_is_shrunk(project, shopkeeper):
    shopkeeper("Take back order T7, please.")
    (project / "variants.txt").write_text(
        "Take it back.\nHello! As you know, no returns are wanted for order T7, thanks.\n"
    )
    report = project.json("fuzz", "--at", 3, "--variants", "variants.txt", code=1)
    assert [tally["count"] for tally in report["outcomes"]] == [1, 1]
    small = report["shrunk"]["value"]
    assert "no returns" in small and "Hello" not in small and len(small) < 45
    assert "small change" in project.tine("fuzz", "--at", 3, "--variants", "variants.txt", code=1).stdout
    assert "has no step 9" in project.tine("fuzz", "--at", 9, code=2).stderr


def test_shrinking_runs_no_words_together():
    assert fuzz.shrunk("Order T7 broke.", "order t7 BROKE.", lambda text: "T7 " not in text) == "Order t7 broke."


def test_shrinking_keeps_json_whole():
    small = fuzz.shrunk({"a": 1, "b": "x", "c": [1]}, {"a": 2, "b": "bad", "c": []}, lambda value: value["b"] == "bad")
    assert small == {"a": 1, "b": "bad", "c": [1]}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("v.txt", "one, two\n\ndrei ü\n"),
        ("v.jsonl", '"one, two"\n\n{"prompt": "drei ü"}'),
        ("v.json", '["one, two",\n"drei ü"]'),
        ("v.csv", '"one, two"\ndrei ü\n'),
        ("v.csv", "id;Prompt\n1;one, two\n\n2;drei ü\n"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_variants_as_people_save_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    assert read_variants(tmp_path / name) == ["one, two", "drei ü"]


@pytest.mark.parametrize(
    ("name", "text", "told"),
    [
        ("v.jsonl", '"a"\n{"pro', "line 2"),
        ("v.csv", 'prompt\n"cut', "line 2"),
        ("v.csv", "a,b\n1,2", "several columns"),
        ("v.txt", "\n", "no variant"),
    ],
)
def test_bad_variants(tmp_path, name, text, told):
    (tmp_path / name).write_text(text)
    with pytest.raises(tine.InputError, match=told):
        read_variants(tmp_path / name)


def test_matrix(project, shopkeeper):
    run = shopkeeper()
    vary = {"step:2": [{"note": "fine"}, {"note": "No returns"}], "model": ["kind", "other"]}
    result = tine.matrix(run, 3, vary, trials=3)
    assert {factor.name: factor.causal for factor in result.factors} == {"step:2": True, "model": False}
    assert [cell.flipped.value for cell in (*result.cells, result.control)] == [0, 0, 1, 1, 0]
    shown = project.tine("matrix", "--at", 3, "--vary", "model=kind,stern", "--trials", 2).stdout
    assert "model: not enough trials" in shown and "control" in shown
    assert "no tool named" in project.tine("matrix", "--at", 3, "--vary", "tool:absent=1,2", code=2).stderr


@pytest.mark.parametrize(
    ("at", "edit", "name"),
    [(2, {"result": "No returns"}, "GET"), (3, {"tool_results": {"read_policy": "No returns"}}, "read_policy")],
)
def test_blame(project, shopkeeper, at, edit, name):
    bad = shopkeeper().fork(at, **edit).rerun()
    good = shopkeeper("Another wording, and another order.")
    result = tine.blame(bad, good)
    first = result.causes[0]
    assert (first.step, first.name.split()[0], first.confirmed) == (at, name, True) and len(result.candidates) > 2
    assert (first.mended.value, first.control.value, project.stage.seen("effect")) == (1, 0, [])
    assert f"step {at}" in project.tine("blame", bad.id, "--good", good.id, code=1).stdout
    with pytest.raises(tine.InputError, match="both runs"):
        tine.blame(good, good)


def test_blame_names_an_unlucky_answer(project, shopkeeper):
    good = shopkeeper()
    [cause] = tine.blame(good.fork(3, result="I would rather not.").rerun(), good).causes
    assert (cause.step, cause.sampling, cause.confirmed) == (3, True, True)


@pytest.mark.parametrize("mends", [all, any], ids=["each is enough to fail", "both are needed to fail"])
def test_two_causes_among_noise(mends):
    found = 0
    for seed in range(40):
        chance = random.Random(seed)
        planted = set(chance.sample(range(20), 2))

        def attempt(swaps, start, number, planted=planted, chance=chance):
            return chance.random() < (0.95 if mends(cause in swaps for cause in planted) else 0.05)

        found += {f.candidate for f in Search(20, attempt, 10).findings() if f.confirmed} == planted
    assert found >= 36
