"""Which of the shared test bodies run on JAX, and when. Each entry is the start of a test's id below `tests/`."""

# These run by default. JAX compiles each operation for each shape, so the other shared bodies need --long.
QUICK = (
    "conformance/test_backends.py",
    "checkpoint/edits/",
    "checkpoint/test_format.py",
    "checkpoint/test_release_0_1.py",
    "engines/test_changing_sets.py",
    "engines/test_unsound_tensors.py",
    "engines/unsound_cases.py",
    "inverse/test_batch_weights.py",
    "keras/",
    "model/test_preemption.py::test_at_random_moments",
    "optimizers/bfloat16/test_rounding.py::test_every_engine_rounds_as_defined",
    "optimizers/test_changing_values.py",
    "optimizers/test_composition.py",
    "optimizers/test_overflow.py",
    "optimizers/test_refusals.py",
    "steps/test_averaged_buffers.py::test_statistics_are_averaged",
    "steps/test_sync.py",
    "steps/test_used_models.py::test_statistics_are_put_back",
    "steps/weighing/",
)

# These differentiate in float64, which a user would have to turn on too. So do the cases that name such a type.
IN_FLOAT64 = (
    "inverse/test_fields.py::test_rosenbrock_follows_scipy",
    "inverse/test_fields.py::test_a_nest_keeps_its_form",
    "inverse/test_fields.py::test_ctrl_c_inside_a_term",
    "inverse/test_tutorials.py::test_the_gradient_of_a_second_derivative",
    "optimizers/rules/test_averaged_weights.py::test_a_model_under_a_step",
    "steps/test_with_loss_and_grad.py::test_nested_arrays_become_tensors",  # It also wants int64.
)

# These cannot apply, by reason.
LEFT_OUT = {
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
    "the body names the frameworks one by one; backends/test_jax.py or porting/test_carrying_jax.py has JAX's form": (
        "backends/test_layouts.py::test_convolutions",
        "backends/test_registry.py::test_names_and_aliases",
        "engines/test_kinds_of_weights.py::test_lazy_is_never_silently_idle",
        "inverse/test_fields.py::test_gradients_of_gathers_are_made_dense",
        "model/test_train.py::test_evaluation_changes_nothing_and_drops_nothing_out",
        "steps/test_accumulation.py::test_a_skip_puts_back_a_flag",
        "steps/test_precision.py::test_a_precision_takes_effect_or_raises",
        "steps/test_with_loss_and_grad.py::test_names_follow_the_structure_and_not_the_instance",
    ),
    "the body lists the frameworks whose matrices are transposed; the conformance suite checks JAX's gradients": (
        "steps/test_with_loss_and_grad.py::test_gradients_are_right_and_do_not_pile_up",
    ),
}


def _is_among(item, starts):
    return item.nodeid.removeprefix("tests/").startswith(starts)


def applies(item):
    is_own_engine = "over its own" in item.name
    return not (is_own_engine or any(_is_among(item, starts) for starts in LEFT_OUT.values()))


def is_quick(item):
    """A test that is written for JAX alone is quick unless it is marked."""
    return getattr(item.get_closest_marker("on"), "args", ()) == ("jax",) or _is_among(item, QUICK)


def needs_float64(item):
    return _is_among(item, IN_FLOAT64) or any(name in item.callspec.id for name in ("float64", "complex128"))
