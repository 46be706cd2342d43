from tests.conformance import FrameworkAdapter


class Adapter(FrameworkAdapter):
    backend = "tensorflow"
    lacks = ("recorded_graph", "fused_engine")

    def set_evaluating(self, model):
        """A plain call of a Keras model evaluates."""
