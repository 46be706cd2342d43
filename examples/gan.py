"""A least-squares GAN that learns a cloud of points: two steps over the same two networks.

UNISTEP_BACKEND=torch python gan.py      # or tensorflow, paddle, mindspore, jax
"""

import numpy as np
from networks import chosen_framework

from unistep import Model, TrainOneStep, named_weights
from unistep.optimizers import Adam

CENTRE, SPREAD = (2.0, -1.0), 0.5
NOISE, BATCH_SIZE, ROUNDS = 4, 256, 200


def main():
    framework, random = chosen_framework(), np.random.default_rng(0)
    generator, critic, mean = framework.mlp(NOISE, 16, 2), framework.mlp(2, 32, 1), framework.mean

    def critic_loss(real, noise):
        return mean((critic(real) - 1) ** 2) + mean(critic(generator(noise)) ** 2)

    def generator_loss(noise):
        return mean((critic(generator(noise)) - 1) ** 2)

    # Both losses run both networks. Each step differentiates only its own weights, so nothing needs detaching.
    train_critic = TrainOneStep(critic_loss, Adam(lr=0.03, beta_1=0.5), named_weights(critic))
    train_generator = TrainOneStep(generator_loss, Adam(lr=0.005, beta_1=0.5), named_weights(generator))

    for number in range(1, ROUNDS + 1):
        real, noise = random.normal(CENTRE, SPREAD, (BATCH_SIZE, 2)), random.normal(size=(BATCH_SIZE, NOISE))
        losses = train_critic(real, noise), train_generator(noise)
        if number % 50 == 0:
            print(f"round {number:3}  critic {losses[0]:.3f}  generator {losses[1]:.3f}")

    points = Model(generator).predict(random.normal(size=(4000, NOISE)))
    print("Centre: {:.2f} {:.2f}  Spread: {:.2f} {:.2f}".format(*points.mean(axis=0), *points.std(axis=0)))


if __name__ == "__main__":
    main()
