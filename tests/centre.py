"""The manual's call centre, whose best profit is 68.095 per unit of time."""

from examples.centre import model


def centre(interest=0.0, **settings):
    return model.replace(interest=interest, **settings)
