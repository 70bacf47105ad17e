"""Other libraries' DCN and xDeepFM, with skctr's architecture, on ordinal-encoded ids."""

import torch
from measure import measure_median_seconds
from quality_peers import import_deepctr

EMBEDDING_DIM, HIDDEN_LAYER_SIZES, DROPOUT, BATCH_SIZE = 16, (256, 128), 0.1, 1024


class Baseline:
    """``forward(ids, dense)`` returns probabilities; ``penalty()`` is the default regularizer."""

    def __init__(self, module, forward, weight_decay=0.0, penalty=lambda: 0):
        self.module, self.forward = module, forward
        self.weight_decay, self.penalty = weight_decay, penalty
        for parent in module.modules():  # remove batch norm, which skctr runs without here
            for name, child in parent.named_children():
                if isinstance(child, torch.nn.BatchNorm1d):
                    setattr(parent, name, torch.nn.Identity())

    def measure_training_throughput(self, ids, dense, y, fused, n_steps):
        """Return rows per second of training steps alone. ``fused`` also omits ``penalty()``."""
        parameters = self.module.train().parameters()
        adam = torch.optim.Adam(parameters, weight_decay=self.weight_decay, fused=fused or None)
        batches = zip(
            ids.split(BATCH_SIZE), dense.split(BATCH_SIZE), y.split(BATCH_SIZE), strict=True
        )

        def run_step():
            *inputs, labels = next(batches)
            loss = torch.nn.functional.binary_cross_entropy(self.forward(*inputs).flatten(), labels)
            adam.zero_grad()
            (loss + (0 if fused else self.penalty())).backward()
            adam.step()

        return BATCH_SIZE / measure_median_seconds(run_step, n_steps)

    @torch.inference_mode()
    def predict(self, ids, dense):
        self.module.eval()
        return torch.cat(
            list(map(self.forward, ids.split(BATCH_SIZE), dense.split(BATCH_SIZE), strict=True))
        )


def build_deepctr(
    vocabulary_sizes,
    n_dense,
    cross_type=None,
    cin_layer_sizes=None,
    cin_activation="identity",
    cin_split_half=False,
):
    deepctr_torch = import_deepctr()
    columns = [
        deepctr_torch.inputs.SparseFeat(f"c{i}", size, EMBEDDING_DIM)
        for i, size in enumerate(vocabulary_sizes)
    ]
    columns += [deepctr_torch.inputs.DenseFeat(f"n{i}") for i in range(n_dense)]
    common_params = {"dnn_hidden_units": HIDDEN_LAYER_SIZES, "dnn_dropout": DROPOUT}
    if cross_type:
        module = deepctr_torch.models.DCN([], columns, 3, cross_type, **common_params)
    else:
        module = deepctr_torch.models.xDeepFM(
            columns,
            columns,
            cin_layer_size=cin_layer_sizes,
            cin_activation=cin_activation.replace("identity", "linear"),
            cin_split_half=cin_split_half,
            **common_params,
        )
    return Baseline(
        module,
        lambda ids, dense: module(torch.cat([ids.float(), dense], dim=1)),
        penalty=lambda: module.get_regularization_loss().sum(),
    )


def build_rechub(vocabulary_sizes, n_dense, cross_type=None, **cin_params):
    from torch_rechub.basic.features import DenseFeature, SparseFeature
    from torch_rechub.models.ranking import DCN, DCNv2

    if not cross_type:
        return None
    features = [
        SparseFeature(f"c{i}", size, EMBEDDING_DIM) for i, size in enumerate(vocabulary_sizes)
    ]
    features += [DenseFeature(f"n{i}") for i in range(n_dense)]
    mlp_params = {"dims": list(HIDDEN_LAYER_SIZES), "dropout": DROPOUT}
    module = (
        DCN(features, 3, mlp_params)
        if cross_type == "vector"
        else DCNv2(features, 3, mlp_params, use_low_rank_mixture=False)
    )

    def forward(ids, dense):
        return module({f.name: x for f, x in zip(features, [*ids.T, *dense.T], strict=True)})

    return Baseline(module, forward, weight_decay=1e-5)


def build_torchfm(
    vocabulary_sizes,
    n_dense,
    cross_type=None,
    cin_layer_sizes=None,
    cin_activation=None,
    cin_split_half=False,
):
    """torchfm omits dense features, which saves a little time. Its CIN always has a ReLU."""
    from torchfm.model.dcn import DeepCrossNetworkModel
    from torchfm.model.xdfm import ExtremeDeepFactorizationMachineModel as XDeepFM

    if cross_type == "matrix":
        return None
    if cross_type:
        module = DeepCrossNetworkModel(
            vocabulary_sizes, EMBEDDING_DIM, 3, HIDDEN_LAYER_SIZES, DROPOUT
        )
    else:
        module = XDeepFM(
            vocabulary_sizes,
            EMBEDDING_DIM,
            HIDDEN_LAYER_SIZES,
            DROPOUT,
            cin_layer_sizes,
            cin_split_half,
        )
    return Baseline(module, lambda ids, dense: module(ids), weight_decay=1e-6)


def build_baselines(vocabulary_sizes, n_dense, **variant):
    for name, build in {
        "DeepCTR-Torch": build_deepctr,
        "torch-rechub": build_rechub,
        "torchfm": build_torchfm,
    }.items():
        if baseline := build(vocabulary_sizes, n_dense, **variant):
            yield name, baseline
