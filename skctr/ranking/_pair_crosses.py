"""Feature crosses of user and item columns, for all pairs of users and items."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from skctr._features.encoder import CROSS_TABLE
from skctr._features.target_encoder import STEPS_PER_KNOT
from skctr._inference.predictor import MemberPredictor
from skctr.ranking._blocks import Block


class PairCrosses:
    """A cross's key is a user's term plus an item's, so it has a grid of their distinct values.

    Each cell of the grid is looked up once, and each distinct key that it finds is embedded once.
    ``side_ids`` are the users' and the items' ids, and ``id_sides`` the side of each id field.
    """

    def __init__(
        self,
        predictor: MemberPredictor,
        crosses: list[int],
        side_ids: list[np.ndarray],
        id_sides: np.ndarray,
    ) -> None:
        encoder, embedding = predictor.member.encoder, predictor.member.module.embedding
        assert encoder.target_encoder is not None
        assert embedding.rates is not None
        pair_rows, tables = [], list[Tensor]()
        for cross in crosses:
            fields = np.array(encoder.crosses[cross])
            side_fields = [fields[id_sides[fields] == side] for side in (0, 1)]
            cross_ids = [ids[rows] for ids, rows in zip(side_ids, side_fields, strict=True)]
            (user_codes, user_keys), (item_codes, item_keys) = (
                pd.factorize(encoder.vocabulary.keys[ids].sum(0)) for ids in cross_ids
            )
            keys = user_keys[:, None] + encoder.target_encoder.cross_salts[cross] + item_keys
            codes, indices = pd.factorize(encoder.cross_index.get_indices(keys.ravel(), cross))
            grid = codes.astype(np.int32).reshape(keys.shape) + sum(map(len, tables))
            pair_rows.append(grid.take(item_codes, axis=1)[user_codes])
            positions = predictor.look_up_positions(CROSS_TABLE, indices[:, None])
            knot_indices = torch.from_numpy(positions).to(embedding.table) / STEPS_PER_KNOT
            tables.append(embedding.rates(knot_indices, [len(id_sides) + cross])[:, 0])
        self._table = torch.cat(tables)
        self.tables = self._table.split(list(map(len, tables)))  # one per cross
        self._pair_rows = torch.from_numpy(np.stack(pair_rows, axis=2)).to(self._table.device)

    def get_rows(self, block: Block) -> Tensor:
        """Return ``(n_users, n_items, n_crosses)`` indices into the concatenated ``tables``."""
        return self._pair_rows[block.users, block.items]

    def embed(self, block: Block) -> Tensor:
        """Return ``(n_users, n_items, n_crosses, dim)`` embeddings."""
        return torch.nn.functional.embedding(self.get_rows(block), self._table)
