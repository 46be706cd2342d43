from tests.frameworks import Base


class Framework(Base):
    name = "numpy"
    half_types = ("float16",)

    def _tensor(self, array):
        return array

    _weight = _numpy = _tensor

    def cast(self, tensor, dtype):
        return tensor.astype(dtype)

    def overwrite(self, weight, values):
        weight[...] = values

    def transpose(self, tensor, axes):
        return tensor.transpose(axes)
