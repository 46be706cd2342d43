"""WithLoss, WithGrad and TrainOneStep. They are written once, over the interface of a backend."""
