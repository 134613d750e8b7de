"""One loaded model. It has a session for each form in which its jobs have needed it, which for most models is one."""

from typing import NamedTuple

from cachetools import LRUCache
from onnx import ModelProto

from gpujobs.core.errors import BuildFailed, OutOfMemory
from gpujobs_workers.runtime.models.rewrites.convolutions import Convolutions, Products, write_as_products
from gpujobs_workers.runtime.models.session import Inputs, ModelSession
from gpujobs_workers.runtime.models.source import ModelSource

_LARGEST_WITH_PRODUCTS = 256 << 20
"""A job may have to wait while such a model is loaded in its other form."""
_MOST_SHAPES = 1024


class Variant(NamedTuple):
    gpu: int | None
    products: Products = ()


class Variants:
    def __init__(self, source: ModelSource, gpu: int | None, *, tf32: bool, wants_products: bool) -> None:
        """Open the variant that suits the shapes which the model declares."""
        self.sessions: dict[Variant, ModelSession] = {}
        self._plain = Variant(gpu)
        self._tf32 = tf32
        self._products: LRUCache[object, Products] = LRUCache(_MOST_SHAPES)
        is_small = len(source.archive or source.proto) <= _LARGEST_WITH_PRODUCTS
        may_have_products = wants_products and is_small and b"Conv" in source.proto
        self._convolutions = Convolutions(source.proto) if may_have_products else None
        self.open(Variant(gpu, self._convolutions.products_as_declared() if self._convolutions else ()), source)

    def choose(self, inputs: Inputs) -> Variant:
        """Only the first size of image that suits products gets them, since each size would need its own weights."""
        if not self._convolutions:
            return self._plain
        shapes = tuple([(name, tensor.shape) for name, (tensor, _) in inputs.items()])
        if (products := self._products.get(shapes)) is None:
            products = self._products[shapes] = self._convolutions.products(dict(shapes))
        variant = Variant(self._plain.gpu, products)
        return variant if variant in self.sessions or not any(each.products for each in self.sessions) else self._plain

    def open(self, variant: Variant, source: ModelSource) -> ModelSession:
        try:
            session = self.sessions[variant] = self._new_session(variant, source)
        except (BuildFailed, OutOfMemory, ValueError):
            if not variant.products:
                raise
            self.give_up_products()  # If the model is at fault, the error should name its own nodes.
            return self.sessions.get(self._plain) or self.open(self._plain, source)
        return session

    def give_up_products(self) -> None:
        self._convolutions = None
        self.sessions = {variant: session for variant, session in self.sessions.items() if not variant.products}

    def _new_session(self, variant: Variant, source: ModelSource) -> ModelSession:
        if variant.products:
            model = ModelProto.FromString(source.proto)
            write_as_products(model, variant.products)
            source = source._replace(proto=model.SerializeToString())
        if variant.gpu is None:
            return ModelSession(source, None)
        from gpujobs_workers.runtime.models.gpu_session import GpuSession

        return GpuSession(source, variant.gpu, tf32=self._tf32)
