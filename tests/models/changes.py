"""Things that users do to a model. Each is done alike to a sharded model and to its plain twin.

A change takes the model and a seeded `random.Random`, which picks its place. It may return a function that gives a
further term of the loss. `stack` undoes what it does outside the model.
"""

import copy
import functools
import sys
from types import MethodType
from unittest import mock

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers.loss import loss_utils

ORDINARY, OTHERS = {}, {}  # the first are never refused


def ordinary(change):
    return ORDINARY.setdefault(change.__name__, change)


def other(change):
    return OTHERS.setdefault(change.__name__, change)


def places(model, heads=True):
    """The modules that give `[batch, tokens, width]`, or a tuple that starts with that: (parent, name, width)."""
    decoder, hidden = model.get_decoder(), model.config.get_text_config().hidden_size
    found = [(decoder, name, hidden) for name, _ in decoder.named_children() if name.endswith(("norm", "embed_tokens"))]
    for index, layer in enumerate(decoder.layers):
        found.append((decoder.layers, str(index), hidden))
        for name, part in layer.named_children():
            found.append((layer, name, hidden))
            found += [(part, last, hidden) for last in ("down_proj", "o_proj", "out_proj") if hasattr(part, last)]
    return found + [(model, "lm_head", model.lm_head.out_features)] * heads


def pick(model, random, **options):
    parent, name, width = random.choice(places(model, **options))
    return getattr(parent, name), width


def on_states(function, output):
    return (function(output[0]), *output[1:]) if isinstance(output, tuple) else function(output)


def steering(model, width):
    """A function of each token alone, by a trained vector that belongs to the whole model."""
    model.steering = nn.Parameter(torch.linspace(0.5, 1.5, width))
    return lambda states: (states * model.steering).tanh() + states


def mixing(model, width, random):
    model.gate = nn.Parameter(torch.zeros(()))

    def at_the_end(states):
        return torch.cat([states[:, :-1], states[:, -1:] * 2], 1)

    return random.choice(
        [
            lambda states: states + 0.1 * states.cumsum(1),
            lambda states: states - 0.5 * states.mean(1, keepdim=True),
            lambda states: states + model.gate * states.roll(1, 1),  # it starts shut
            lambda states: states + 1 / states.shape[1],
            at_the_end,
        ]
    )


class Wrapper(nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def __getattr__(self, name):
        return self._modules["inner"] if name == "inner" else getattr(self._modules["inner"], name)

    def forward(self, *args, **kwargs):
        return on_states(self.function, self.inner(*args, **kwargs))


def apply(way, model, random, stack, make):
    parent, name, width = random.choice(places(model))
    module, function = getattr(parent, name), make(model, width)
    if way == "hook":
        module.register_forward_hook(lambda _, args, output: on_states(function, output))
    elif way == "swap":
        setattr(parent, name, Wrapper(module, function))
    elif way == "patch":
        own = module.forward
        patch = lambda *args, **kwargs: on_states(function, own(*args, **kwargs))  # noqa: E731
        module.forward = functools.wraps(own)(patch) if random.random() < 0.5 else patch
    else:

        class Subclass(type(module)):
            def forward(self, *args, **kwargs):
                return on_states(function, super().forward(*args, **kwargs))

        module.__class__ = Subclass


for way in ("hook", "swap", "patch", "subclass"):
    ORDINARY[f"per_token_{way}"] = functools.partial(apply, way, make=steering)
    OTHERS[f"mixing_{way}"] = lambda model, random, stack, way=way: apply(
        way, model, random, stack, functools.partial(mixing, random=random)
    )


@ordinary
def lora(model, random, stack):
    torch.manual_seed(1)
    targets = random.choice([["q_proj", "q_a_proj", "in_proj"], ["o_proj", "out_proj", "lm_head"]])
    inject_adapter_in_model(LoraConfig(r=2, target_modules=targets, init_lora_weights=False), model)


@ordinary
def hook_that_looks(model, random, stack):
    seen, (module, _) = [], pick(model, random)
    register = random.choice([module.register_forward_hook, module.register_forward_pre_hook])
    register(lambda _, *given: seen.append(given), with_kwargs=random.random() < 0.5)


@ordinary
def pair_of_hooks(model, random, stack):
    """An external adapter: one hook keeps the input, and the other adds a term of it."""
    hidden, kept = model.config.get_text_config().hidden_size, []
    norms = [part for layer in model.get_decoder().layers for name, part in layer.named_children() if "norm" in name]
    model.adapter = nn.Parameter(torch.eye(hidden).roll(1, 0) / 2)
    module = random.choice(norms)
    module.register_forward_pre_hook(lambda _, args: kept.append(args[0]))
    module.register_forward_hook(lambda _, args, output: output + kept.pop() @ model.adapter)


@ordinary
def computed_steering(model, random, stack):
    """The vector is made before the layers run, from a weight that the patch also uses."""
    module, width = pick(model, random)
    model.steering, own, made = nn.Parameter(torch.linspace(0.5, 1.5, width)), module.forward, {}
    model.register_forward_pre_hook(lambda *_: made.update(vector=model.steering.square()))
    module.forward = lambda *a, **k: on_states(lambda x: x * made["vector"] + model.steering, own(*a, **k))


@ordinary
def fresh_layer(model, random, stack):
    layers = model.get_decoder().layers
    index = random.randrange(len(layers))
    layer = type(layers[index])(model.get_decoder().config, index)
    layer.load_state_dict(layers[index].state_dict())
    layers[index] = layer


@ordinary
def dynamic_rotary(model, random, stack):
    decoder = model.get_decoder()
    for name, rotary in decoder.named_children():
        if getattr(rotary, "rope_type", None) == "default":
            config = copy.deepcopy(decoder.config)
            config.rope_parameters |= {"rope_type": "dynamic", "factor": 4.0, "partial_rotary_factor": 1.0}
            config.max_position_embeddings = 8
            setattr(decoder, name, type(rotary)(config))


@ordinary
def forward_without_ours(model, random, stack):
    """As Liger does: the class's forward is bound anew, over any wrapper."""
    for module in model.modules():
        if type(module).forward is not nn.Module.forward and random.random() < 0.7:
            module.forward = MethodType(type(module).forward, module)


def around_the_model(change):
    """`change(model, forward, inputs)` becomes the model's forward, by a subclass or by a patch."""

    @functools.wraps(change)
    def applied(model, random, stack):
        way, own, kind = random.choice(["subclass", "patch", "class"]), model.forward, type(model)
        if way == "patch":
            model.forward = lambda **inputs: change(model, own, inputs)
            return

        def forward(self, *args, inner=kind.forward, **inputs):
            return change(self, functools.partial(inner, self, *args), inputs)

        model.__class__ = type(kind.__name__, (kind,), {"__module__": kind.__module__ if way == "class" else __name__})
        type(model).forward = forward

    return ordinary(applied)


@around_the_model
def masks_labels(model, forward, inputs):
    return forward(**inputs | {"labels": inputs["labels"].where(inputs["labels"] % 3 > 0, -100)})


@around_the_model
def own_mask(model, forward, inputs):
    mask, labels = inputs["attention_mask"].clone(), inputs["labels"].clone()
    mask[:, 2:5], labels[:, 2:6] = 0, -100
    return forward(**inputs | {"attention_mask": mask, "labels": labels})


@around_the_model
def calls_twice(model, forward, inputs):
    first = forward(**inputs)
    shorter = {name: value[:, :7] if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}
    return type(first)(loss=first.loss + forward(**shorter, position_ids=3 + torch.arange(7)[None]).loss)


@around_the_model
def reads_states(model, forward, inputs):
    states = model.base_model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).last_hidden_state
    outputs = forward(**inputs)
    return type(outputs)(loss=outputs.loss + states[inputs["attention_mask"].bool()].cumsum(0).square().mean())


@around_the_model
def reads_logits(model, forward, inputs):
    outputs = forward(**inputs)
    if outputs.logits is None:  # a patch around a sharded forward is a caller like any other
        outputs = forward(**inputs, keep_logits=True)
    term = (outputs.logits / 2).logsumexp(-1)[inputs["attention_mask"].bool()].square().mean()
    return type(outputs)(loss=outputs.loss + term)


@ordinary
def hook_on_the_backbone(model, random, stack):
    kept = []
    random.choice([model.base_model, model.get_decoder()]).register_forward_hook(lambda _, a, out: kept.append(out[0]))
    return lambda batch: kept.pop()[batch["attention_mask"].bool()].cumsum(0).square().mean()


@ordinary
def wrapped_backbone(model, random, stack):
    def mixed(outputs):
        outputs["last_hidden_state"] = outputs.last_hidden_state.cumsum(1)
        return outputs

    model.model = Wrapper(model.model, mixed)


@ordinary
def own_cross_entropy(model, random, stack):
    own = loss_utils.fixed_cross_entropy

    def doubled(source, *args, **kwargs):
        return own(2 * source, *args, **kwargs)

    if own.__name__ != "doubled":  # the twin's change has done it
        stack.enter_context(mock.patch.object(loss_utils, "fixed_cross_entropy", doubled))


@other
def patch_on_the_backbone(model, random, stack):
    own, changes_mask = model.base_model.forward, random.random() < 0.3

    def forward(*args, attention_mask=None, **kwargs):
        mask = attention_mask.index_fill(1, torch.tensor(1), 0) if changes_mask else attention_mask
        outputs = own(*args, attention_mask=mask, **kwargs)
        outputs["last_hidden_state"] = (outputs.last_hidden_state * attention_mask[..., None]).cumsum(1)
        return outputs

    model.base_model.forward = forward


@other
def kept_for_the_loss(model, random, stack):
    (module, _), kept, way = pick(model, random, heads=False), [], random.randrange(4)

    def first(*values):
        return next(x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and x.is_floating_point())

    def storing(*args, own=module.forward, **kwargs):
        output = own(*args, **kwargs)
        module.term = first(output).square().mean()
        return output

    if way == 0:
        module.forward = storing
        return lambda batch: module.term
    if way == 1 and not isinstance(module, nn.Embedding):
        module.register_forward_pre_hook(lambda _, *given: kept.append(first(given)), with_kwargs=True)
    else:
        module.register_forward_hook(lambda _, *given: kept.append(first(given[:: way - 3 or 1])), with_kwargs=True)
    return lambda batch: kept[-1].square().mean()


@other
def convolution(model, random, stack):
    layer, hidden = random.choice(model.get_decoder().layers), model.config.get_text_config().hidden_size
    name = next(name for name, _ in layer.named_children() if "norm" in name)
    torch.manual_seed(1)
    convolve = nn.Conv1d(hidden, hidden, 3, padding=1)
    setattr(layer, name, Wrapper(getattr(layer, name), lambda states: convolve(states.mT).mT))
    getattr(layer, name).convolve = convolve


@other
def shifted_keys(model, random, stack):
    """A function of the modelling file is replaced. A token that sees only itself would not show this one."""
    file = sys.modules[type(model.get_decoder()).__module__]
    own = getattr(file, "apply_rotary_pos_emb", None)

    def shifting(*args, **kwargs):
        query, key = own(*args, **kwargs)
        return query, key + key.roll(1, 2)

    if own is not None and getattr(own, "__name__", "") != "shifting":
        stack.enter_context(mock.patch.object(file, "apply_rotary_pos_emb", shifting))


@other
def patched_method(model, random, stack):
    """Not a forward, but a method that one calls: Gemma's norms have one, and so has latent attention."""
    found = [(part, name) for part in model.modules() for name in ("_norm", "expand_kv") if hasattr(part, name)]
    if found:
        module, name = random.choice(found)
        own = getattr(module, name)
        setattr(module, name, lambda states, *rest: own(states + states.roll(1, -2), *rest))
