import pytest

from llmortem.compare.before_after import judge_rollouts
from tests.compare.fleets import Fleet
from tests.lakes import analyse, assert_same_contents
from tests.report.lakes import at
from tests.telemetry import START, Log, save_scrapes

OLD = [f"chat-7d9f8c6b54-{letter * 5}" for letter in "abc"]
NEW = [f"chat-5c8b7f9d66-{letter * 5}" for letter in "def"]


def found(fleet, folder):
    """Each rollout's minute, old and new runs, surviving old replicas and changed settings."""
    return [
        (
            (r.started_at - at()).total_seconds() / 60,
            len(r.old),
            len(r.new),
            len(r.survivors),
            [c.name for c in r.changes],
        )
        for r in fleet.save(folder).rollouts
    ]


def rolling(new=NEW, lag=2, **settings):
    """Each old pod stops `lag` minutes after its replacement starts."""
    fleet = Fleet()
    for n, (old, replacement) in enumerate(zip(OLD, new, strict=True)):
        fleet.start(old, 0, 60 + 3 * n + lag, "shutdown").start(replacement, 60 + 3 * n, 200, **settings)
    return fleet


def steady():
    fleet = Fleet()
    for pod in OLD:
        fleet.start(pod, 0, 200)
    return fleet


def restart_loop():
    fleet = Fleet()
    for minute in range(0, 60, 5):
        fleet.start("a", minute, minute + 4, "shutdown")
    return fleet.start("a", 60, 99, dtype="half")


def churn(name):
    fleet = Fleet()
    for n in range(30):
        fleet.start(name.format(n), 2 * n, 2 * n + 7, "shutdown")
    return fleet


@pytest.mark.parametrize(
    ("fleet", "expected"),
    [
        pytest.param(rolling(version="0.33.0"), [(60, 3, 3, 0, ["version"])], id="surge"),
        pytest.param(rolling(lag=-0.5, enforce_eager=True), [(60, 3, 3, 0, ["enforce_eager"])], id="no surge"),
        pytest.param(rolling(OLD, lag=-0.5, dtype="half"), [(60, 3, 3, 0, ["dtype"])], id="same names"),
        pytest.param(rolling(), [(60, 3, 3, 0, [])], id="only the pod template differs"),
        pytest.param(
            rolling(version="0.33.0").start("chat-5c8b7f9d66-ggggg", 90, 120, "shutdown", "0.33.0"),
            [(60, 3, 3, 0, ["version"])],
            id="scaling out afterwards",
        ),
        pytest.param(steady().start("chat-7d9f8c6b54-ggggg", 90, 120, "shutdown"), [], id="scaling out"),
        pytest.param(steady().start(NEW[0], 90, 200, version="0.33.0"), [(90, 3, 1, 3, ["version"])], id="canary"),
        pytest.param(churn("chat-7d9f8c6b54-{:05}"), [], id="autoscaled pods come and go"),
        pytest.param(steady().start("chat-7d9f8c6b54-ggggg", 90, 200, master_addr="b"), [], id="a pod's own settings"),
        pytest.param(
            Fleet()
            .start("a-0", 0, 99, kv="engine_id='0d8e1f5c-1111-4222-8333-a1b2c3d4e5f6', ip='10.0.0.7'")
            .start("a-1", 50, 99, kv="engine_id='77aa1f5c-1111-4222-8333-a1b2c3d4e5f6', ip='10.0.0.8'"),
            [],
            id="ids and addresses in settings",
        ),
        pytest.param(churn("chat-{}"), [], id="so do other replicas"),
        pytest.param(Fleet().start("a-0", 0, 60).start("a-1", 61, 99), [(61, 1, 1, 0, [])], id="a new address"),
        pytest.param(Fleet().start("a", 0, 5, "shutdown").start("a", 6, 9), [(6, 1, 1, 0, [])], id="a plain restart"),
        pytest.param(
            restart_loop(), [(5, 1, 1, 0, []), (60, 1, 1, 0, ["dtype"])], id="a loop of restarts, and its cure"
        ),
        pytest.param(Fleet().start("a", 0, 60, "crash").start("a", 61, 99), [], id="recovery from a crash"),
        pytest.param(steady().start("chat-0", 0, 60, "shutdown").start("chat-0", 61, 200), [], id="one restarts"),
        pytest.param(Fleet().start("a", 0, 60, "shutdown").start("a", 900, 999), [], id="the next day's work"),
        pytest.param(Fleet().start("a-0", 0, 60).start("a-1", 0.2, 60, dtype="half"), [], id="unlike from the start"),
        pytest.param(
            Fleet().start("a", 0, 5, "shutdown").start("a", 6, 11, "shutdown", dtype="half").start("a", 12, 17),
            [(6, 1, 1, 0, ["dtype"]), (12, 1, 1, 0, ["dtype"])],
            id="there and back",
        ),
    ],
)
def test_what_is_a_rollout(fleet, expected, tmp_path):
    assert found(fleet, tmp_path) == expected


def test_a_replica_known_only_from_metrics_is_not_taken_for_a_canary(tmp_path):
    fleet = Fleet().start("a-0", 0, 99, dtype="half").start("a-1", 50, 99, version=None)
    fleet.runs[-1]["args"] = '{"kv_cache_dtype": "auto", "gpu_memory_utilization": 0.92}'
    fleet.runs[0]["args"] = '{"kv_cache_dtype": "auto", "dtype": "half"}'
    assert found(fleet, tmp_path) == []


def verdicts(fleet, folder):
    return judge_rollouts(fleet.save(folder).lake, []).select("verdict", "summary").rows()


def test_new_pods_that_cannot_start_are_one_rollout_and_a_bad_one(tmp_path):
    fleet = steady().serve(OLD[0], 1, 200)
    for minute in (60, 62, 66):
        fleet.start(NEW[0], minute, minute + 1, "startup_failure", "0.33.0", comes_up=False)
    assert verdicts(fleet, tmp_path) == [("worse", "Crashes and failed starts went from 0 to 3.")]


def test_a_flag_that_lets_the_server_start_helped(tmp_path):
    fleet = Fleet().start("a", 0, 1, "startup_failure", comes_up=False).start("a", 5, 30, max_model_len=4096, dtype="x")
    fleet.runs[-1]["version"] = "0.33.0"
    assert verdicts(fleet.serve("a", 6, 30), tmp_path) == [("better", "Crashes and failed starts went from 1 to 0.")]


def test_a_canary_is_compared_with_the_replicas_beside_it(tmp_path):
    fleet = steady().start(NEW[0], 60, 200, version="0.33.0").serve(NEW[0], 61, 200, slower=2)
    for pod in OLD:
        # Everything became slower at the time of the canary's start, which is not the canary's doing.
        fleet.serve(pod, 1, 60).serve(pod, 60, 200, slower=2)
    assert verdicts(fleet, tmp_path)[0][0] == "no_change"


def test_old_pods_that_die_as_they_are_replaced_do_not_make_the_new_ones_better(tmp_path):
    fleet = rolling(version="0.33.0").serve(OLD[0], 1, 60).serve(NEW[0], 61, 200)
    for run in fleet.runs[::2]:
        run["end_reason"] = "crash"
    assert verdicts(fleet, tmp_path)[0][0] == "no_change"


def test_warm_up_is_left_out(tmp_path):
    fleet = Fleet().start("a", 0, 60, "shutdown").start("a", 61, 130, version="0.33.0").serve("a", 1, 60)
    fleet.serve("a", 62, 130, slower=lambda minute: 8 if minute < 66 else 1)
    assert verdicts(fleet, tmp_path)[0][0] == "no_change"


def test_the_verdict_follows_the_data_and_ends_as_if_all_had_come_at_once(tmp_path):
    log = Log().launch().stats(10, 900, running=4, generated=400).launch(920, "0.12.0")
    log.save(tmp_path / "in/server.log")
    query = "select rollout_id, changes, verdict, round(latency_ratio, 1) from rollouts"
    [first] = analyse(tmp_path / "lake", tmp_path / "in")(query)
    assert first[1:3] == ("version 0.11.2 → 0.12.0", "inconclusive")
    log.stats(930, 1800, running=8, generated=400).save(tmp_path / "in/server.log")
    assert analyse(tmp_path / "lake", tmp_path / "in")(query)[0][:3] == (*first[:2], "worse")
    analyse(tmp_path / "fresh", tmp_path / "in")
    assert_same_contents(tmp_path / "lake", tmp_path / "fresh")


def test_metrics_alone_show_a_restart_and_its_cache_settings(tmp_path):
    for name, started, is_on in (("1.txt", 0, True), ("2.txt", 320, False)):
        metrics = {"process_start_time_seconds": START.timestamp() + started, "num_requests_running": 1}
        scrapes = save_scrapes(tmp_path / "in" / name, range(started + 20, started + 300, 20), **metrics)
        labels = f'cache_dtype="auto",enable_prefix_caching="{is_on}",num_gpu_blocks_override="None"'
        scrapes.write_text(f"{scrapes.read_text()}vllm:cache_config_info{{{labels}}} 1\n")
    sql = analyse(tmp_path / "lake", tmp_path / "in")
    assert sql("select changes from rollouts") == [("enable_prefix_caching true → false",)]


@pytest.mark.parametrize(("minutes", "announced"), [(63, "inconclusive"), (90, "worse")])
def test_a_start_that_does_not_finish_is_announced_only_once_it_is_overdue(tmp_path, minutes, announced):
    fleet = Fleet().start(OLD[0], 0, minutes).serve(OLD[0], 1, minutes)
    history = fleet.start(NEW[0], 60, 61, version="0.33.0", comes_up=False).save(tmp_path)
    assert judge_rollouts(history.lake, [])["verdict"].to_list() == [announced]
    assert history.compare_rollout(history.rollouts[0]).verdict == "worse"


def test_one_replica_that_never_gets_ready_outweighs_the_others_speed(tmp_path):
    fleet = Fleet().start(OLD[0], 0, 60, "shutdown").start(OLD[1], 0, 60, "shutdown").serve(OLD[0], 1, 60)
    fleet.start(NEW[0], 60, 120).serve(NEW[0], 61, 120, slower=0.5).start(NEW[1], 60, 61, comes_up=False)
    history = fleet.save(tmp_path)
    result = history.compare_rollout(history.rollouts[0])
    assert (result.verdict, result.reasons[0]) == ("worse", "1 replica did not get ready in 1 h.")
