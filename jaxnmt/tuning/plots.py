"""Plots of a study's optimisation history and hyperparameter importances."""

import warnings
from pathlib import Path

import numpy as np
import optuna
from matplotlib.figure import Figure
from optuna.trial import TrialState

from jaxnmt.run.plots import save_figure


def _get_trial_values(study: optuna.Study, state: TrialState) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers and the objective values of the trials in `state`."""
    trials = [trial for trial in study.get_trials(states=[state]) if trial.value is not None]
    return np.array([trial.number for trial in trials]), np.array([trial.value for trial in trials])


def plot_history(study: optuna.Study, metric_name: str, path: Path) -> None:
    sign = 1 if metric_name == "bleu" else -1  # The study maximises BLEU or the negated loss.
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    pruned_numbers, pruned_values = _get_trial_values(study, TrialState.PRUNED)
    trial_numbers, values = _get_trial_values(study, TrialState.COMPLETE)
    axes.plot(pruned_numbers, sign * pruned_values, "C7x", label="pruned")
    axes.plot(trial_numbers, sign * values, "C0o", label="complete")
    axes.step(trial_numbers, sign * np.maximum.accumulate(values), "C1", where="post", label="best so far")
    axes.set(xlabel="trial", ylabel="validation BLEU" if metric_name == "bleu" else "validation loss")
    axes.grid(alpha=0.3)
    axes.legend()
    save_figure(figure, path)


def plot_importances(study: optuna.Study, path: Path) -> None:
    """Writes nothing until two trials are complete."""
    if len(study.get_trials(states=[TrialState.COMPLETE])) < 2:
        return
    # Optuna warns that the evaluator is experimental, and that there are few trials.
    with warnings.catch_warnings(action="ignore"):
        importances = optuna.importance.get_param_importances(
            study, evaluator=optuna.importance.PedAnovaImportanceEvaluator()
        )
    figure = Figure(figsize=(7, 1.2 + 0.4 * len(importances)), layout="constrained")
    axes = figure.subplots()
    axes.barh(list(importances)[::-1], list(importances.values())[::-1])
    axes.set(xlabel="importance (PED-ANOVA)", xlim=(0, 1))
    save_figure(figure, path)
