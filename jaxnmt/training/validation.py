"""Validation loss and BLEU."""

import math
import statistics

import jax
import numpy as np

from jaxnmt.config.data_schema import DataConfig
from jaxnmt.config.schema import Config
from jaxnmt.data.packing import MIN_BUCKET_LENGTH, BatchPacker
from jaxnmt.data.token_store import encode_pairs
from jaxnmt.engine import JaxEngine
from jaxnmt.model.params import weights_to_params
from jaxnmt.run.progress import Validation
from jaxnmt.training.distributed import ProcessGroup
from jaxnmt.training.loss import Objective, compute_summed_loss
from nmtcore import metrics
from nmtcore.inference.translator import Translator
from nmtcore.languages import Direction
from nmtcore.model.directory import Model
from nmtcore.model.weights import Weights
from nmtcore.readers.pairs import Pair
from nmtcore.text.document import Format

_compute_batch_loss = jax.jit(compute_summed_loss, static_argnums=(1, 3))


class Validator:
    """Evaluates weights in float32, as they will be served. The pairs are sharded across the hosts."""

    def __init__(
        self, model: Model, pairs: dict[Direction, list[Pair]], config: Config, hosts: ProcessGroup
    ) -> None:
        self._hosts = hosts
        # A model that is trained on paragraphs is served without sentence splitting.
        is_paragraph_model = config.data.max_length > DataConfig.model_fields["max_length"].default
        self._format: Format = "raw" if is_paragraph_model else "text"
        self._local_pairs = {direction: pairs[direction][hosts.index :: hosts.count] for direction in pairs}
        packer = BatchPacker(
            model.metadata.model.vocabulary.pad_id,
            max(MIN_BUCKET_LENGTH, config.train.batch_tokens // jax.device_count()),
        )
        stores = [
            encode_pairs(local_pairs, model.tokenizer.for_target(direction.target))
            for direction, local_pairs in self._local_pairs.items()
        ]
        self._batches = [batch for store in stores for batch in packer.pack_all(store)]
        self._local_token_count = sum(int(store.target.lengths.sum()) for store in stores)
        self._engine = JaxEngine(model.metadata.model, model.weights)
        self._translator = Translator(self._engine, model.metadata, model.tokenizer)

    def __call__(self, weights: Weights, step: int) -> Validation:
        """Compute the loss per token and the mean greedy BLEU over directions. Every host must call this."""
        engine = self._engine
        engine.params = jax.device_put(weights_to_params(weights))
        local_loss = sum(
            float(_compute_batch_loss(engine.params, engine.model, batch, Objective(), None))
            for batch in self._batches
        )
        local_sums = np.array([local_loss, self._local_token_count])
        loss, token_count = self._hosts.all_reduce_sum(local_sums).tolist()
        if not math.isfinite(loss):
            return Validation(step, loss, 0.0)
        return Validation(step, loss / token_count, self._compute_bleu())

    def _compute_bleu(self) -> float:
        local_statistics = []
        for (source_lang, target_lang), pairs in self._local_pairs.items():
            translator = self._translator.for_languages(source_lang, target_lang)
            results = translator.translate([source for source, _ in pairs], format=self._format, beam=1)
            hypotheses = [result.text for result in results]
            references = [target for _, target in pairs]
            local_statistics.append(metrics.compute_bleu_statistics(hypotheses, references, target_lang))
        global_statistics = self._hosts.all_reduce_sum(np.array(local_statistics)).tolist()
        return statistics.fmean(map(metrics.compute_bleu, global_statistics))
