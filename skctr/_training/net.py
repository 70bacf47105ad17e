"""The skorch net that users and their callbacks see."""

from collections.abc import Iterator
from typing import Any, NoReturn, Self

import numpy as np
import torch
from skorch import NeuralNetClassifier, NeuralNetRegressor
from skorch.callbacks import PrintLog, TrainEndCheckpoint
from skorch.utils import to_numpy
from torch import Tensor

from skctr._inference.model import Member
from skctr._objectives.label_encoder import ClassificationEncoder
from skctr._objectives.objective import Objective
from skctr._parameters import Parameters
from skctr._training.callbacks import NamedCallbacks
from skctr._training.optimizer import RowWiseOptimizer
from skctr._training.step import WeightedLoss
from skctr._training.trainer import Trainer
from skctr.nn import FieldModel, Inputs


class FieldNet(Trainer):
    def forward_iter(self, X: Any, training: bool = False, device: str = "cpu") -> Iterator[Tensor]:
        """Yield the logits of a batch or a dataset that a callback has received."""
        was_training = self.module_.training
        self.module_.train(training)
        try:
            if isinstance(X, Inputs):
                with torch.set_grad_enabled(training):
                    outputs = [self.infer(X)]
            else:
                loaders = self._require_encoded(X).loaders
                outputs = [self._predict_logits(loader) for loader in loaders]
        finally:
            self.module_.train(was_training)
        return (logits.float().to(device) for logits in outputs)

    def infer(self, x: Any, **params: Any) -> Tensor:
        if not isinstance(x, Inputs):
            self._raise_unsupported("reads only encoded rows", "decision_function")
        return self.module_(x).mean(1)

    def get_loss(self, y_pred: Tensor, y_true: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Return the unweighted mean loss."""
        objective, y_true = self.criterion_.objective, torch.as_tensor(y_true, device=y_pred.device)
        return objective.compute_loss(y_pred, y_true).mean() * objective.reporting_scale

    def fit(self, X: Any, y: Any = None, **params: Any) -> NoReturn:
        self._raise_unsupported("cannot encode a table", "fit")

    def partial_fit(self, X: Any, y: Any = None, classes: Any = None, **params: Any) -> NoReturn:
        self._raise_unsupported("cannot encode a table", "partial_fit")

    def set_params(self, **params: Any) -> Self:
        """During training, ``lr`` sets the dense learning rate, and the table's in proportion."""
        fixed: tuple[str, ...] = "module", "criterion"
        if self.context_ is None:
            fixed += "lr", "optimizer", "max_epochs"
        if any(name.startswith(fixed) for name in params):
            self._raise_unsupported(f"cannot change {', '.join(params)}", "set_params")
        if "lr" in params:
            self.lr = params.pop("lr")
            dense_group, table_group = self.optimizer_.param_groups
            dense_group["lr"], table_group["lr"] = self.lr, self.lr * self.embedding_lr_ratio_
        return super().set_params(**params)

    def load_params(self, *args: Any, checkpoint: Any = None, **kwargs: Any) -> None:
        """Also accepts a ``TrainEndCheckpoint``, of which the estimator ran only a copy."""
        if isinstance(checkpoint, TrainEndCheckpoint):
            checkpoint = checkpoint.initialize().checkpoint_
        super().load_params(*args, checkpoint=checkpoint, **kwargs)


class ClassifierNet(FieldNet, NeuralNetClassifier):
    def predict(self, X: Any) -> np.ndarray:
        return self.criterion_.objective.label_encoder.select_classes(self.predict_proba(X))


class RegressorNet(FieldNet, NeuralNetRegressor):
    def predict(self, X: Any) -> np.ndarray:
        return self.predict_proba(X)[:, 0]

    def get_loss(self, y_pred: Tensor, y_true: Any, *args: Any, **kwargs: Any) -> Tensor:
        encoder = self.criterion_.objective.label_encoder
        return super().get_loss(y_pred, encoder.encode(to_numpy(y_true)))


def make_net(
    module: FieldModel,
    objective: Objective,
    optimizer: RowWiseOptimizer,
    callbacks: NamedCallbacks | None = None,
    verbose: int = 0,
    **kwargs: Any,
) -> FieldNet:
    net_type: type[FieldNet] = RegressorNet
    if isinstance(objective.label_encoder, ClassificationEncoder):
        net_type = ClassifierNet
        kwargs["classes"] = np.indices(objective.label_encoder.classes.shape)[-1]
    has_print_log = any(isinstance(callback, PrintLog) for _, callback in callbacks or [])
    return net_type(
        module,
        criterion=WeightedLoss(objective),
        optimizer=optimizer,
        lr=optimizer.defaults["lr"],
        callbacks=callbacks,
        train_split=None,
        predict_nonlinearity=objective.predict,
        device=module.bias.device,
        verbose=0 if optimizer.group.rank else int(verbose or has_print_log),
        **kwargs,
    ).initialize()


def make_idle_net(params: Parameters, objective: Objective, member: Member) -> FieldNet:
    """Return a net for a loaded member. Its optimizer has the saved state, but never steps."""
    accumulators = torch.from_numpy(member.optimizer_state.accumulators.array)
    accumulators = accumulators.to(member.module.bias.device)
    optimizer = RowWiseOptimizer(
        member.module,
        counts=accumulators,
        accumulators=accumulators,
        lr=params.learning_rate,
        embedding_lr=params.embedding_learning_rate,
        l2=params.embedding_l2,
        batch_size=1,
        batch_fraction=1,
        seed=0,
    )
    return make_net(member.module, objective, optimizer)
