"""The all-reduce of each gradient bucket may start once that bucket is complete, and no earlier."""

from unittest.mock import MagicMock

import numpy as np
import torch
from helpers import CUDA_DEVICE
from random_models import build_random_model, create_trainer, draw_examples

from fairseq.ops.cuda import gradients
from fairseq.ops.cuda.gradients import GradientReducer


def test_a_bucket_is_complete_when_its_event_is_recorded(monkeypatch):
    """The events are stand-ins, which copy the whole gradient when they are recorded."""
    model, bucket_size = build_random_model("cuda", 0, 30).train(), 2048
    trainer, corpus = create_trainer(model), draw_examples(0, 30)
    buffer, snapshots = trainer.optimizer.buffer, {}

    def create_event(external):
        event = MagicMock()
        event.record = lambda: snapshots.update({reducer._events.index(event): buffer.gradients.clone()})
        return event

    monkeypatch.setattr(gradients, "BUCKET_SIZE", bucket_size)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "Stream", MagicMock())
        patch.setattr(torch.cuda, "Event", create_event)
        reducer = model.backend._writer.reducer = GradientReducer(buffer)
    monkeypatch.setattr(model.backend._graphs, "run", lambda key, function, inputs: function())
    for is_capturing in (False, True):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", MagicMock(return_value=is_capturing))
        trainer._compute_gradients(corpus, [np.arange(3)], 1)
        assert bool(reducer.recorded_buckets) == is_capturing
    buckets = buffer.gradients.split(bucket_size)
    assert reducer.recorded_buckets == snapshots.keys() == set(range(len(buckets)))
    for index, bucket in enumerate(buckets):
        assert torch.equal(snapshots[index].split(bucket_size)[index], bucket)
    encoder_weight = model.encoder.layers[0].fc2.weight
    assert not buffer.get_view(snapshots[len(buckets) - 1], encoder_weight).any(), "the decoder's are complete first"
    model.backend.zero_gradients([])
    assert not reducer.recorded_buckets, "a worker without a batch must not rely on an earlier graph's events"


if CUDA_DEVICE.type == "cuda":

    def test_each_bucket_is_reduced_once_it_is_complete(monkeypatch):
        """A stand-in for the all-reduce copies each bucket when its stream gets there, while the backward pass runs."""
        monkeypatch.setattr(gradients, "BUCKET_SIZE", 1 << 18)
        sizes = {"encoder_layers": 4, "decoder_layers": 4, "encoder_embed_dim": 256, "encoder_ffn_embed_dim": 1024}
        model = build_random_model("cuda", 0, 30, torch.bfloat16, **sizes).train()
        trainer, corpus = create_trainer(model), draw_examples(0, 30)
        buffer = trainer.optimizer.buffer
        model.backend.attach_parameters(buffer, is_distributed=True)
        copies = torch.empty_like(buffer.gradients)

        def copy_bucket(bucket):
            copies.narrow(0, bucket.storage_offset(), len(bucket)).copy_(bucket)

        for number in range(5):
            torch.cuda._sleep(100_000_000)  # so that the host enqueues everything before the device starts
            trainer._compute_gradients(corpus, [np.arange(20).repeat(100)], number)
            model.backend.reduce_gradients([slice(0, len(copies))], copy_bucket)
            assert torch.equal(copies, buffer.gradients)
        assert len(model.backend._writer.reducer.recorded_buckets) == -(-len(copies) // gradients.BUCKET_SIZE)
