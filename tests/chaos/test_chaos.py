from tests.chaos.rig import MODES, Rig


def test_a_short_run_of_faults_loses_nothing_and_the_checker_sees_a_worker_that_commits_early(tmp_path):
    with Rig(tmp_path, list(MODES), brokers=1, workers=1, seed=0) as rig:
        verdicts = rig.run(
            10_000, ["kill_worker_that_is_behind", "restart_triton", "stop_worker", "cut_kafka", "stop_broker"]
        )
    for mode in ("at_least_once", "exactly_once"):
        verdict = verdicts[mode]
        assert verdict.requests >= 10_000
        assert (verdict.lost, verdict.wrong, verdict.out_of_order) == (0, 0, 0)
    assert verdicts["exactly_once"].repeated == 0
    assert verdicts["commits_early"].lost > 0
