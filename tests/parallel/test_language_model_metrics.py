"""A language model's accuracy under DDP, where a step reports the loss of all ranks and each has logits of its own."""

import numpy as np
import pytest

from tests.model.test_transformers_outputs import PADDED, SETTINGS, accuracy, batches, own_logits
from tests.parallel.jobs import results, scenario
from tests.parallel.problems import agreed
from tests.parallel.test_wrapped_ranks import start_torch
from unistep import Model
from unistep.metrics import Accuracy
from unistep.optimizers import SGD

pytestmark = [pytest.mark.on("torch"), pytest.mark.long("torch")]


@scenario
def found_and_expected(comm, framework):
    import transformers
    from torchmetrics.text import Perplexity

    start_torch()
    torch, pairs = framework.library, []
    for name, family, shifted in [("GPT2LMHeadModel", "GPT2", True), ("BartForCausalLM", "Bart", False)]:
        torch.manual_seed(0)
        kind, (whole,) = getattr(transformers, name), batches(PADDED, ())
        net = kind(kind.config_class(**SETTINGS[family], vocab_size=11))
        wrapped = torch.nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
        model = Model(wrapped, optimizer=SGD(0.0), metrics=[Accuracy(), Perplexity(ignore_index=-100)])
        (row,) = model.train(1, [batches(PADDED)[comm.rank]], verbose=False).rows
        loss = net(**{key: torch.tensor(array) for key, array in whole.items()}).loss.item()
        expected = accuracy(own_logits(torch, net, whole), PADDED, shifted), np.exp(loss)
        pairs.append([[row["accuracy"], row["perplexity"]], list(expected)])
    return pairs


def test_the_metrics_are_those_of_the_whole_batch(framework):
    for found, expected in agreed(results(found_and_expected, framework, 2, engine="torch")):
        assert found == pytest.approx(expected, rel=1e-5)
