"""What the caller of `from_native` can leave out without noticing."""

import pytest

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
