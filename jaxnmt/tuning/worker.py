"""A study's worker, which claims and trains trials until none is left."""

from collections.abc import Callable

import jax
import optuna
from optuna.trial import TrialState

from jaxnmt.run.progress import Validation
from jaxnmt.training import trainer
from jaxnmt.training.distributed import ProcessGroup
from jaxnmt.tuning.study import Study, Trial, format_hyperparameters
from nmtcore.errors import DivergenceError, UserError
from nmtcore.system.console import log_message


def _train_trial(
    study: Study, trial: Trial, trim_heap: Callable[[], object] | None
) -> tuple[TrialState, float | None]:
    """Return the trial's final state, and its objective value if it is complete."""
    hyperparameters = study.suggest_hyperparameters(trial)
    log_message(f"Trial {trial.optuna.number}: {format_hyperparameters(hyperparameters)}")

    def get_objective_value(validation: Validation) -> float:
        return validation.bleu if study.config.train.select_by == "bleu" else -validation.loss

    def report_validation(validation: Validation) -> None:
        trial.optuna.report(get_objective_value(validation), validation.step)
        if trial.optuna.should_prune():
            raise optuna.TrialPruned(f"it is worse than the median at step {validation.step:,}")

    def log_outcome(outcome: str, error: Exception) -> None:
        log_message(f"Trial {trial.optuna.number} {outcome}: {str(error).partition('. ')[0]:.300}")

    try:
        config = study.build_config(hyperparameters)
        data = study.start_or_resume(trial, config)
    except UserError as error:  # Individually valid values may be invalid in combination.
        log_outcome("failed", error)
        return TrialState.FAIL, None
    try:
        validation = trainer.train(config, data, trial.run, ProcessGroup(), report_validation, trim_heap)
    except (optuna.TrialPruned, DivergenceError) as error:
        log_outcome("is pruned", error)
        return TrialState.PRUNED, None  # Also after divergence, because TPE ignores failed trials.
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        log_outcome("failed", error)
        return TrialState.FAIL, None
    return TrialState.COMPLETE, get_objective_value(validation)


def run_trials(study: Study, trim_heap: Callable[[], object] | None = None) -> None:
    """Train the remaining trials of `study`. `trim_heap` is passed to `trainer.train`."""
    for trial in study.claim_trials():
        study.finish_trial(trial, *_train_trial(study, trial, trim_heap))
        jax.clear_caches()  # No later trial reuses this trial's compiled step.
