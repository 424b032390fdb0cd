import pytest

from tests.chaos.checker import LOST
from tests.chaos.rig import MODES, Rig
from tests.chaos.traffic import BURSTS

STEPS = [
    ("quoted_errors", "kill_worker_that_is_behind"),
    ("large_requests", "restart_triton"),
    ("wide_outputs", "stop_worker"),
    ("failing_runs", "cut_kafka"),
    ("broken_version", "hang_model"),
    ("large_failures", "add_partitions"),
    ("raising_codec", "recreate_topics"),
    ("bad_reply_topics", "stop_broker"),
]


@pytest.mark.timeout(900)
def test_a_short_run_keeps_every_promise_and_the_checker_sees_a_worker_that_commits_early(tmp_path):
    assert {"failing_backlog", *dict(STEPS)} == set(BURSTS)
    with Rig(tmp_path, list(MODES), brokers=1, workers=1, seed=0) as rig:
        verdicts = rig.run(10_000, "failing_backlog", STEPS)
    for mode in ("at_least_once", "exactly_once"):
        assert verdicts[mode].requests > 10_000
        assert not verdicts[mode].broken_promises(), "\n".join([mode, *verdicts[mode].broken_promises()])
    assert verdicts["commits_early"].findings[LOST] > 0
