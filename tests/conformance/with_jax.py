from tests.conformance import FrameworkAdapter


class Adapter(FrameworkAdapter):
    backend = "jax"
    lacks = ("recorded_graph", "sparse_gradients")
