"""Small networks whose layers have names, as a model file's do."""

import rabbet as rb
from rabbet import xp
from rabbet.graph import Layer, origin

HOSTILE = '</script><img src=x onerror="document.title=1">"]; evil -> x [label="\\N &amp; $style [red]\x1b[2J\n\\'


def named(name, function, *operands):
    with origin([Layer(name, function.__name__.title())]):
        return function(*operands)


def sines(middle="middle"):
    network = rb.Network()
    x = named("first", xp.sin, network.input("x", (8,)))
    network.output("y", named("last", xp.sin, named(middle, xp.exp, x)))
    return network


def chain(length):
    network = rb.Network()
    x = network.input("x", (8,))
    for number in range(length):
        x = named(f"layer {number}", (xp.sin, xp.cos)[number % 2], x)
    network.output("y", x)
    return network
