"""Replaces the nodes that would keep a model from being tried on made-up inputs.

A random node gets fixed draws, so that runs can be compared. An encoder of categories stops refusing unknown ones.
"""

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from gpujobs_workers.runtime.models.graphs import attributes_of, find_all, replace_nodes

_NEARLY_ZERO = 1e-30


def use_stand_ins(model: ModelProto) -> bool:
    """Change the model in place, and return whether it needed any."""
    return replace_nodes([*find_all(model, GraphProto), *model.functions], _stand_ins)


def _stand_ins(node: NodeProto) -> list[NodeProto] | None:
    """The nodes that take this one's place, or None if it can stay."""
    if node.op_type == "OneHotEncoder" and any(each.name == "zeros" and not each.i for each in node.attribute):
        lenient = helper.make_node(node.op_type, node.input, node.output, node.name, domain=node.domain)
        lenient.attribute.extend(each for each in node.attribute if each.name != "zeros")
        return [lenient]
    if node.op_type == "Dropout" and any(node.input[2:]):  # The third input turns training on.
        return [helper.make_node("Dropout", node.input[:1], node.output)]
    if not node.op_type.startswith(("RandomNormal", "RandomUniform", "Bernoulli", "Multinomial")):
        return None
    given = attributes_of(node)
    fixed = f"{node.output[0]}/fixed"
    if node.op_type == "Bernoulli":
        if "dtype" not in given:
            return [helper.make_node("Round", node.input, node.output)]
        return [
            helper.make_node("Round", node.input, [fixed]),
            helper.make_node("Cast", [fixed], node.output, to=given["dtype"]),
        ]
    if node.op_type == "Multinomial":
        return [
            helper.make_node("ArgMax", node.input, [fixed], axis=1),
            helper.make_node("Concat", [fixed] * given.get("sample_size", 1), [f"{fixed}/all"], axis=1),
            helper.make_node("Cast", [f"{fixed}/all"], node.output, to=given.get("dtype", TensorProto.INT32)),
        ]
    if node.op_type.startswith("RandomNormal"):
        narrow = {"mean": given.get("mean", 0.0) + given.get("scale", 1.0) / 2, "scale": _NEARLY_ZERO}
    else:
        narrow = dict.fromkeys(["low", "high"], (given.get("low", 0.0) + given.get("high", 1.0)) / 2)
    return [helper.make_node(node.op_type, node.input, node.output, **(given | narrow))]
