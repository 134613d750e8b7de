"""Changes to a model's graph that let scikit-learn's default exports run here."""

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from gpujobs.core.models import Labels
from gpujobs_workers.runtime.models.graphs import find_all

_REWRITTEN_OPS = (b"ZipMap", b"StringNormalizer")


def may_need_rewrites(proto: bytes) -> bool:
    return any(op in proto for op in _REWRITTEN_OPS)


def remove_zipmaps(graph: GraphProto) -> dict[str, Labels]:
    """Make each output that is a map from classes to scores a tensor. Return the classes, by output."""
    classes: dict[str, Labels] = {}
    for node in graph.node:
        if (node.domain, node.op_type, len(node.output)) == ("ai.onnx.ml", "ZipMap", 1):
            texts = [text.decode(errors="replace") for attribute in node.attribute for text in attribute.strings]
            classes[node.output[0]] = (*texts, *(number for attribute in node.attribute for number in attribute.ints))
            node.domain, node.op_type = "", "Identity"
            node.ClearField("attribute")
        elif node.op_type == "Identity" and node.input and node.input[0] in classes:
            classes |= dict.fromkeys(node.output, classes[node.input[0]])
    for value in (*graph.value_info, *graph.output):
        if value.name in classes:
            value.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, [None, len(classes[value.name])]))
    return classes


def use_builtin_locale(model: ModelProto) -> None:
    """Replace StringNormalizer's default locale, which servers seldom have, with one that has the same cases."""
    for node in find_all(model, NodeProto):
        if node.op_type == "StringNormalizer":
            locale = next((attribute for attribute in node.attribute if attribute.name == "locale"), None)
            if locale is None:
                node.attribute.append(helper.make_attribute("locale", "C.UTF-8"))
            elif locale.s == b"en_US.UTF-8":
                locale.s = b"C.UTF-8"
