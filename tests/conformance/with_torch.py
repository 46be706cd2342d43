from tests.conformance import FrameworkAdapter


class Adapter(FrameworkAdapter):
    backend = "torch"
