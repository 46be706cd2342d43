from tests.conformance import FrameworkAdapter


class Adapter(FrameworkAdapter):
    backend = "mindspore"
    lacks = ("recorded_graph", "sparse_gradients", "random_state", "bfloat16_autocast")
