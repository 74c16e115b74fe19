import pytest
from msgspec.structs import replace

import tine
from tine.objects.codec import encode


def test_filters_agree_between_a_store_and_files(project, support):
    code = 'import tine\nask(sys.argv[1] + "\\n\\"é\\"", model=sys.argv[2])\ntine.outcome(sys.argv[3])\nsys.exit(sys.argv[3] == "lost")'
    won = project.record(code, "Kettle", "large", "won", app="shop")
    lost = project.record(code, "toaster", "small", "lost", app="shop", exit_code=1)
    fork = won.fork(1)
    project.repo.pack([support, won, lost, fork], "all.tine")
    cases = [
        ({"app": "shop", "limit": 2}, [fork, lost]),
        ({"status": "failed"}, [lost]),
        ({"outcome": "won"}, [won]),
        ({"model": "large"}, [fork, won]),
        ({"since": won.created, "until": fork.created}, [lost, won]),
        ({"text": "KETTLE LEAKS"}, [support]),
        ({"text": 'toaster\n"é"'}, [lost]),
        ({"where": '"pay_back" in tools && steps == 7 && usage.input_tokens > 1000'}, [support]),
        ({"where": 'outcome == "lost" || exit_code > 0'}, [lost]),
        ({"where": "labels.resolved"}, []),
        ({"where": 'created > timestamp("2020-01-01T00:00:00Z") && parent != null'}, [fork]),
    ]
    for filters, runs in cases:
        assert project.repo.log(**filters) == project.repo.log("all.tine", **filters) == runs, filters
    assert [entry["run"] for entry in project.json("log", "--where", "exit_code == 1")["runs"]] == [lost.id]


@pytest.mark.parametrize("where", ["status ==", "steps", "nonesuch == 1", "status > 1", "usage.nonesuch > 1"])
def test_bad_condition(project, support, where):
    with pytest.raises(tine.InputError):
        project.repo.log(where=where)


def test_search_reads_what_was_said_in_any_script(project):
    pieces = [
        b'data: {"choices": [{"delta": {"content": "%b"}}]}\n\n' % text.encode() for text in ("Warr", "anty: ΣΟΦΌΣ")
    ]
    project.stage.before_answering.append(lambda handler, hit: handler.stream(pieces))
    code = 'post("/v1/chat/completions", {"model": "m", "messages": [{"role": "user", "content": "Straße İzmir 退款 e\\u0301cran"}]})'
    run, other = project.record(code, user="U-17", tags={"plan": "pro"}), project.record("ask('Hi')")
    project.repo.pack([run, other], "both.tine")
    said = ["warranty", "σοφός", "STRASSE", "izmir", "退款", "Écran", "u-17", "plan=pro"]
    for text in [*said, "assistant", "choices", "content", '"', "a%", "a OR b*"]:
        assert project.repo.log(text=text) == project.repo.log("both.tine", text=text) == [run] * (text in said), text


def test_a_common_word_is_found_in_every_run_once(project):
    record = project.record("print('kettle')")._record
    copies = [encode(replace(record, created=record.created - n)) for n in range(1, 1200)]
    project.repo._store.write(lambda batch: [batch.put("run", copy) for copy in copies])
    assert project.repo.log(text="kettle") == project.repo.log() and len(project.repo.log()) == 1200


def test_the_index_follows_the_store_and_may_be_lost(project):
    index, first = project / ".tine/index.sqlite", project.record("ask('A kettle')")
    assert not index.exists() and project.repo.log(text="kettle") == [first] and b"kettle" in index.read_bytes()
    second = project.record("ask('Another kettle')")
    assert project.repo.log(text="kettle") == [second, first]
    index.write_bytes(b"damaged" * 1000)
    assert project.repo.log(text="kettle") == project.repo.log(text="kettle") == [second, first]
    project.repo.erase(second, 1)
    assert b"another" not in project.stored().lower() and project.repo.log(text="kettle") == [first]
    project.repo.remove(first), project.repo.gc()
    assert b"kettle" not in project.stored()
