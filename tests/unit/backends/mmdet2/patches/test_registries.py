"""Every registry can be listed, whoever made it and whenever."""

from mmcv.utils import Registry

from odet.backends.common import registries
from odet.framework import framework


def classes_in(name):
    held = (classes for registry, classes in framework().registered_classes() if registry == name)
    return {kind for classes in held for kind in classes}


def test_the_registries_of_both_frameworks_are_listed():
    assert "BN" in classes_in("norm layer")  # MMCV fills this one before the patch is installed.
    assert "FasterRCNN" in classes_in("models")


def test_a_users_registry_is_listed_once_and_keeps_its_scope(monkeypatch):
    monkeypatch.setattr(registries, "_registries", dict(registries._registries))
    own = Registry("teacher")
    for name in ("Small", "Large"):
        own.register_module(module=type(name, (), {}))
    assert classes_in("teacher") == {"Small", "Large"}
    assert sum(one is own for one in registries.all_registries()) == 1
    assert own.scope == __name__.partition(".")[0]
