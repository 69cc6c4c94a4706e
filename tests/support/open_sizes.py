"""Running networks with their dimensions open, by NumPy, and counting the plans that this takes."""

import numpy as np

import rabbet as rb
from rabbet.frontend.array import as_array


def opened(network, backend="reference", **options):
    """A model that keeps sizes open, as by default only one whose first backend gains by that does."""
    model = rb.compile(network, [backend], **options)
    model.plans.compiler.keeps_sizes_open = True
    return model


def of_any_shape(network):
    """The network with every axis of every input open, whatever it declares."""
    inputs = [rb.Spec(spec.name, None, spec.dtype) for spec in network.inputs]
    return rb.Network.from_recipe(network.build, inputs, [], network.initial_state)


def eager(network):
    """A judge that builds the network on constants, and so knows every size as a number."""

    def judge(feeds):
        inputs, state = ({name: as_array(x) for name, x in xs.items()} for xs in (feeds, network.initial_state))
        return [np.asarray(x) for x in network.build(inputs, state).outputs.values()]

    return judge


def assert_serves(model, judge, calls, plans=1):
    """The model gives what the judge does for each call, with so many plans, of which none fell back on numbers."""
    for feeds in calls:
        model.reset()
        for got, want in zip(model.run(feeds).values(), judge(feeds), strict=True):
            if want.dtype.kind in "fc":
                np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5, strict=True)
            else:
                np.testing.assert_array_equal(got, want, strict=True)
    assert [plan.notes for plan in model.plans] == [()] * plans
