"""The progress bar of one member's training."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

from skctr._training.state import StepHook, TrainingState

_BAR_FORMAT = "{desc} |{bar}| {n_fmt}/{total_fmt} [{elapsed}]{postfix}"


@contextmanager
def show_progress(title: str, steps_per_epoch: int, n_epochs: int | None) -> Iterator[StepHook]:
    """If ``n_epochs`` is unknown, the bar covers the current epoch."""

    def update_bar(state: TrainingState) -> None:
        epoch, step = (
            (state.epoch, state.step) if state.step else (state.epoch - 1, steps_per_epoch)
        )
        bar.set_description_str(f"{title}epoch {epoch + 1}", refresh=False)
        bar.set_postfix_str(_format_status(state), refresh=False)
        n_steps = step + (epoch * steps_per_epoch if n_epochs else 0)
        if n_steps < bar.n:
            bar.n = bar.last_print_n = 0
        bar.update(n_steps - bar.n)

    with tqdm(total=steps_per_epoch * (n_epochs or 1), bar_format=_BAR_FORMAT, miniters=1) as bar:
        yield update_bar


def _format_status(state: TrainingState) -> str:
    if not state.history:
        return ""
    name = "loss" if math.isnan(state.history[-1]["val_loss"]) else "val_loss"
    status = f"{name} {state.history[-1][name]:.4g}"
    if stopper := state.stopper:
        limit = stopper.step_limit
        status += (
            f", no gain {limit if stopper.should_stop else stopper.n_steps_without_improvement}"
        )
        status += f"/{limit}"
    return status
