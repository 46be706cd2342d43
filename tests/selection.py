"""Which tests run on which backend, and why the others do not. A path is the start of a test's id below `tests/`."""

from tests import frameworks

# The core contract: every backend runs all of these in CI, so none of them can be marked `long`.
CORE = (
    "conformance/",
    "optimizers/rules/",
    "optimizers/test_cases.py",
    "optimizers/test_state_dict.py",
    "test_maths.py",
    "test_transforms.py",
    "steps/",
    "checkpoint/edits/",
    "checkpoint/test_resume.py",
    "model/test_resume.py",
)

# What --quick runs: the conformance suite on every backend, and more on the two that start the quickest.
_CONFORMANCE = "conformance/test_backends.py"
QUICK = dict.fromkeys(frameworks.ALL, (_CONFORMANCE,)) | {
    "numpy": (_CONFORMANCE, "optimizers/", "schedules/", "steps/", "checkpoint/", "model/test_train.py"),
    "torch": (_CONFORMANCE, "steps/", "checkpoint/test_resume.py", "model/test_train.py"),
}

# The shared test bodies that cannot run on JAX, by reason.
NOT_ON_JAX = {
    "JAX has no LayerParallel": ("parallel/layers/",),
    "JAX cannot be bridged": ("porting/test_bridge.py",),
    "from_native takes no optax transformation": ("porting/test_from_native",),
    "JAX has no engine of its own, only MPI": (
        "parallel/test_engines.py",
        "parallel/test_data_parallel.py::test_each_frameworks_own_engine",
        "parallel/test_data_parallel.py::test_every_kind_of_buffer_goes_over_the_own_engine",
    ),
    "the ranks would need jax_enable_x64, and are shared with the other tests": (
        "inverse/test_ranks.py::test_two_ranks_equal_one",
        "inverse/test_ranks.py::test_ranks_share_a_terms_mean",
        "parallel/test_communicator.py::test_tensors_come_back_as_the_frameworks_own",
    ),
    "JAX has no data loader": ("model/test_loaders.py::test_loaders_are_read_whole",),
    "the body names the frameworks one by one; backends/test_jax.py or porting/test_conversion_jax.py has JAX's form": (
        "backends/test_layouts.py::test_convolutions",
        "backends/test_registry.py::test_names_and_aliases",
        "engines/test_kinds_of_weights.py::test_lazy_is_never_silently_idle",
        "inverse/test_fields.py::test_gradients_of_gathers_are_made_dense",
        "model/test_train.py::test_evaluation_changes_nothing_and_drops_nothing_out",
    ),
}

# These differentiate in float64, which a JAX user would have to turn on too. So do the cases that name such a type.
FLOAT64_ON_JAX = (
    "inverse/test_fields.py::test_rosenbrock_follows_scipy",
    "inverse/test_fields.py::test_a_nest_keeps_its_form",
    "inverse/test_fields.py::test_ctrl_c_inside_a_term",
    "inverse/test_tutorials.py::test_the_gradient_of_a_second_derivative",
    "optimizers/rules/test_averaged_weights.py::test_a_model_under_a_step",
    "steps/test_with_loss_and_grad.py::test_nested_arrays_become_tensors",  # It also wants int64.
)

LONG, NOT_QUICK = "slow; --long runs them", "not in --quick"


def backends_of(item):
    """The backends that a test needs."""
    if item.get_closest_marker("across"):
        return set(frameworks.ALL)
    parameters = _parameters(item)
    return {parameters.get("framework") or parameters.get("autodiff") or "numpy"}


def why_left_out(item, options):
    """None for a test that runs."""
    backends = backends_of(item)
    if backends == {"tensorflow"} and _parameters(item).get("engine") == "ops":
        return 'TensorFlow has only the ops engine, which engine="auto" covers'
    if backends == {"jax"}:
        if "over its own" in item.name:
            return "JAX has no engine of its own, only MPI"
        if reason := next((reason for reason, paths in NOT_ON_JAX.items() if _is_among(item, paths)), None):
            return reason
    if options.quick and not all(_is_among(item, QUICK[name]) for name in backends):
        return NOT_QUICK
    return LONG if _is_long(item, backends) and not options.long else None


def needs_float64(item):
    """Only the shared bodies get it. JAX's own tests check what happens without it."""
    if backends_of(item) != {"jax"} or item.get_closest_marker("on") or "conformance" in item.nodeid:
        return False
    return _is_among(item, FLOAT64_ON_JAX) or any(name in item.callspec.id for name in ("float64", "complex128"))


def _is_long(item, backends):
    marker = item.get_closest_marker("long")
    if marker is None or backends.isdisjoint(marker.args or ("tensorflow", "mindspore")):
        return False
    assert not _is_among(item, CORE), f"{item.nodeid} is part of the core contract, so it cannot be marked long."
    return not ("unless" in marker.kwargs and marker.kwargs["unless"](**_parameters(item)))


def _is_among(item, paths):
    return item.nodeid.removeprefix("tests/").startswith(paths)


def _parameters(item):
    return getattr(getattr(item, "callspec", None), "params", {})
