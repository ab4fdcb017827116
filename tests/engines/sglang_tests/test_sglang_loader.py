"""What SGLang's plugin loader does with the entry point."""

from collections import defaultdict
from importlib.metadata import version

import pytest
from sglang.srt import plugins
from sglang.srt.mem_cache.pool_host import mha, mla
from sglang.srt.plugins.hook_registry import HookRegistry

from kvtier.engines import sglang_plugin
from kvtier.engines.sglang import _interface


@pytest.fixture
def load_again(monkeypatch):
    """Runs the loader, and gives the targets of kvtier's hooks. None is applied a second time."""

    def load():
        monkeypatch.setattr(plugins, "_plugins_loaded", False)
        monkeypatch.setattr(HookRegistry, "_hooks", defaultdict(list))
        plugins.load_plugins()
        return {
            target
            for target, hooks in HookRegistry._hooks.items()
            if any(source.dist_name == "kvtier" for _, _, source in hooks)
        }

    return load


def test_the_plugin_names_this_version():
    assert version("sglang") in sglang_plugin.TESTED_VERSIONS


def test_another_version_starts_with_a_warning(load_again, monkeypatch, caplog):
    monkeypatch.setattr(_interface, "TESTED_VERSIONS", ("0.1",))
    assert load_again()
    assert f"kvtier was tested with SGLang 0.1, and this is {version('sglang')}" in caplog.messages


def test_every_hook_is_applied(load_again):
    applied = set(HookRegistry._patched)
    targets = load_again()
    assert "sglang.srt.mem_cache.pool_host.mla.MLATokenToKVPoolHost.__init__" in targets
    assert targets <= applied


@pytest.mark.parametrize("switch", [None, "", "0"])
def test_an_installed_package_hooks_nothing_by_itself(load_again, monkeypatch, switch):
    monkeypatch.delenv("KVTIER_SGLANG")
    if switch is not None:
        monkeypatch.setenv("KVTIER_SGLANG", switch)
    assert load_again() == set()


def test_a_mistyped_switch_stops_the_launch(load_again, monkeypatch):
    monkeypatch.setenv("KVTIER_SGLANG", "yes")
    with pytest.raises(SystemExit, match="KVTIER_SGLANG is 'yes'; it must be 0 or 1"):
        load_again()


def test_a_changed_method_stops_the_launch(load_again, monkeypatch):
    def backup(self, device_pool, device_indices, host_indices, io_backend): ...

    monkeypatch.setattr(mla.MLATokenToKVPoolHost, "backup_from_device_all_layer", backup)
    with pytest.raises(SystemExit, match=r"not recognise .*backup_from_device_all_layer.*tested"):
        load_again()
    assert not HookRegistry._hooks


def test_a_missing_class_stops_the_launch(load_again, monkeypatch):
    monkeypatch.delattr(mha, "MHATokenToKVPoolHost")
    with pytest.raises(SystemExit, match=r"not recognise .*MHATokenToKVPoolHost.*tested"):
        load_again()
