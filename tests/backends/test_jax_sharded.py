import pytest

from tests import processes


@pytest.mark.on("jax")
def test_weights_on_several_devices(framework, pytestconfig):
    options = ["-q", "-p", "no:cacheprovider", "--backends", "jax", *["--long"] * pytestconfig.option.long]
    flags = "--xla_force_host_platform_device_count=4"
    processes.output("-m", "pytest", *options, "tests/backends/jax_sharded_cases.py", XLA_FLAGS=flags)
