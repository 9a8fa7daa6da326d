"""The mixin under ``every="2%"`` and ``max_outage``, and the figures that it logs."""

from contextlib import ExitStack
from datetime import timedelta

from transformers import TrainerCallback

from tests.integrations.trainers import make_trainer, outcome
from tests.runtime.helpers import logged, steps_in
from tests.runtime.loop import has, once, quick_to_notice
from tests.support.proxy import FaultyProxy, Status
from tests.support.servers import free_port

HOUR = timedelta(hours=1)


class UntilReported(TrainerCallback):
    def on_log(self, args, state, control, logs, **kwargs):
        if "checkpoint/age_seconds" in logs:
            self.logs, control.should_training_stop = dict(logs), True


def test_it_saves_by_share_and_reports_the_cost(tmp_path):
    reporter = UntilReported()
    trainer = make_trainer(
        tmp_path,
        save_strategy="no",
        max_steps=5000,
        callbacks=[reporter],
        checkpoint_options={"every": "50%"},
    )
    trainer.train()
    assert steps_in(trainer.checkpointer.path)[-1] == trainer.state.global_step
    assert 0 < reporter.logs["checkpoint/time_lost_share"] < 1
    assert "checkpoint/" not in str(trainer.state.log_history)


def test_a_run_that_is_too_short_for_its_share_still_saves_its_last_step(tmp_path):
    options = {"save_strategy": "no", "checkpoint_options": {"every": "0.001%"}}
    trainer = make_trainer(tmp_path, max_steps=4, **options)
    trainer.train()
    assert steps_in(trainer.checkpointer.path) == [4]


def test_a_resume_waits_for_a_store_that_refuses_connections(tmp_path, minio):
    plain = make_trainer(tmp_path / "plain", plain=True, max_steps=4)
    plain.train()
    url, port = minio.fresh_url(), free_port()

    def trainer_with(options):
        given = {"storage_options": options, "max_outage": HOUR}
        return make_trainer(
            tmp_path, max_steps=4, checkpoint_path=url, checkpoint_options=given
        )

    trainer_with(minio.options).train()
    trainer = trainer_with(minio.options_at(f"http://127.0.0.1:{port}"))
    with quick_to_notice(), logged() as lines, ExitStack() as stack:
        once(
            lambda: has(lines, "The load waits"),
            lambda: stack.enter_context(FaultyProxy(minio, port=port)),
        )
        trainer.train(resume_from_checkpoint=trainer.has_checkpoint())
    assert has(lines, "Loaded step 4")
    assert outcome(trainer)["weights"] == outcome(plain)["weights"]


def test_a_best_model_that_an_outage_cost_gives_way_to_the_one_before(tmp_path, minio):
    class Outage(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 2:
                trainer.checkpointer.wait()
                proxy.inject(Status(503), times=None)
            if state.global_step == 6:
                proxy.heal()

    with FaultyProxy(minio) as proxy, quick_to_notice(), logged() as lines:
        trainer = make_trainer(
            tmp_path,
            max_steps=8,
            eval_strategy="steps",
            eval_steps=2,
            load_best_model_at_end=True,
            metric_for_best_model="score",
            scores=(3, 9, 1, 2),
            save_total_limit=1,
            callbacks=[Outage()],
            checkpoint_path=minio.fresh_url(),
            checkpoint_options={"storage_options": proxy.options, "max_outage": HOUR},
        )
        trainer.train()
    assert has(lines, "Step 4 had the best metric", "Step 2 counts as the best")
    assert (trainer.state.best_metric, trainer.state.best_global_step) == (3, 2)
    assert has(lines, "Loaded step 2")
    assert steps_in(trainer.checkpointer.path, storage_options=minio.options) == [2, 8]
