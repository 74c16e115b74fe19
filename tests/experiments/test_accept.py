import shlex

import tine

PAYS = """
    import tine
    @tine.tool
    def book(cents):
        return cents, "booked"
    cents = 1998
    print(post("/refund", {"cents": cents}), book(cents))
"""


def test_a_made_up_answer_is_not_kept_until_a_stub_gives_one(project):
    project.stage.routes["/refund"] = lambda handler, hit: handler.reply({"paid": hit.json["cents"], "left": 8002})
    file = tine.promote(project.record(PAYS), "golden")
    before = file.read_bytes()
    project.edit("1998", "1999")
    lines = project.tine("accept", "golden", code=1).stdout.splitlines()
    assert file.read_bytes() == before
    told = {
        label: [line.split(None, 1)[1] for line in lines if line.split()[:1] == [label]]
        for label in ("before", "after", "needs")
    }
    assert '"paid": 1998' in told["before"][0] and '"paid": 1999' in told["after"][0]
    stubs = shlex.split(" ".join(told["needs"]).replace("8002", "8001"))
    assert project.json("accept", "golden", *stubs)["replaced"] == [str(file)]
    kept = project.repo.get(file)
    assert kept.outcome.stdout == """{"paid": 1999, "left": 8001} (1999, 'booked')\n"""
    assert not any(step.made_up for step in kept.steps) and tine.gate("golden").ok and project.stage.hits == []


def test_an_effect_that_was_not_performed_needs_a_stub_even_if_the_code_goes_on(project):
    tine.promote(project.record("ask('Hello')"), "golden")
    project.edit("ask('Hello')", "ask('Hello')\ntry: post('/mail', 1)\nexcept OSError: pass")
    result = tine.accept("golden")
    assert result.replaced == [] and "/mail=VALUE" in result.updates[0].stubs[0]
    assert tine.accept("golden", stubs={"/mail": "sent"}).replaced
