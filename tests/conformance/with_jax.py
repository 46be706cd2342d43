from tests.conformance import FrameworkAdapter


class Adapter(FrameworkAdapter):
    backend = "jax"

    @property
    def lacks(self):
        return "recorded_graph", "sparse_gradients", *["fused_engine"] * (not self.framework.fuses)
