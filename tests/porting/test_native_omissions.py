"""What the caller of `from_native` can leave out without noticing."""

import pickle

import numpy as np
import pytest

from unistep import TrainOneStep, WithLoss
from unistep.porting import from_native


@pytest.mark.on("torch")
def test_a_plateau_scheduler_cannot_be_forgotten(framework):
    torch = framework.library
    native, other = (torch.optim.SGD([framework.weight([1.0])], 0.5) for _ in range(2))
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(native)
    with pytest.raises(ValueError, match="Pass it as scheduler="):
        from_native(native)
    assert from_native(native, scheduler=scheduler).current_lr == 0.5
    assert from_native(native, without=["schedule"]).lr == from_native(other).lr == 0.5


@pytest.mark.on("torch")
def test_without_the_model_a_weight_that_was_left_out_does_not_begin_to_train(framework):
    torch, batch = framework.library, (np.ones((1, 1)), np.full((1, 1), 9.0))
    net = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    native, body, head = torch.optim.SGD(net[1].parameters(), 0.1), net[0].bias.item(), net[1].bias.item()
    for model, optimizer in (pickle.loads(pickle.dumps((net, from_native(native)))), (net, from_native(native))):
        with pytest.raises(ValueError, match=r"did not train '0\.weight'"):
            TrainOneStep(WithLoss(model, torch.nn.MSELoss()), optimizer)(*batch)
    assert (net[0].bias.item(), net[1].bias.item()) == (body, head)
    TrainOneStep(WithLoss(net, torch.nn.MSELoss()), from_native(native), net[1].parameters())(*batch)
    assert net[0].bias.item() == body
    assert net[1].bias.item() > head
