import runpy
import sys
from pathlib import Path

import pytest
import torch
from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch

from odet.diagnostics.findings import OdetError
from odet.ops.apex import amp
from odet.project.notes import take_notes


def as_users_code(code):
    Path("paper.py").write_text(code)
    return runpy.run_path("paper.py")


def test_deformable_detrs_extension_gives_the_values_and_gradients_of_mmcvs():
    extension = as_users_code("import MultiScaleDeformableAttention as it")["it"]
    del sys.modules[extension.__name__]
    assert [note.where for note in take_notes()][-1] == extension.__name__
    shapes, starts = torch.tensor([[3, 2]]), torch.tensor([0])
    sizes = (1, 6, 2, 4), (1, 5, 2, 1, 3, 2), (1, 5, 2, 1, 3)
    values, *rest = (torch.rand(size, requires_grad=True) for size in sizes)
    expected = multi_scale_deformable_attn_pytorch(values, shapes, *rest)
    wanted = torch.autograd.grad(expected.sum(), (values, *rest))
    with torch.no_grad():
        output = extension.ms_deform_attn_forward(values, shapes, starts, *rest, 64)
        ones = torch.ones_like(output)
        gradients = extension.ms_deform_attn_backward(values, shapes, starts, *rest, ones, 64)
    torch.testing.assert_close([output, *gradients], [expected, *wanted])


def test_code_with_a_fallback_keeps_it():
    Path("setup.py").write_text("CUDAExtension(name='paper_ext')")
    code = "try:\n    import paper_ext\nexcept ImportError:\n    paper_ext = None"
    assert as_users_code(code)["paper_ext"] is None


def test_a_module_that_the_project_does_not_compile_stays_missing():
    with pytest.raises(ModuleNotFoundError):
        as_users_code("import paper_ext")


def test_amp_accumulates_true_gradients_and_skips_a_step_that_overflowed(monkeypatch):
    monkeypatch.setattr(amp, "_state", amp._State())
    weight = torch.nn.Parameter(torch.zeros(1))
    amp.scale_gradients([optimizer := torch.optim.SGD([weight], lr=1)], "cpu", "dynamic")
    for factors in ([1.0, 2.0], [torch.inf]):
        for factor in factors:
            with amp.scale_loss(weight.sum() * factor, optimizer) as scaled:
                scaled.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (weight.item(), amp.state_dict()["loss_scaler0"]["loss_scale"]) == (-3, 2**15)
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 8.0, "unskipped": 3}})
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 8.0, "unskipped": 3}}


COMPILES = "from torch.utils.cpp_extension import load\n"


def test_kernels_that_cannot_be_compiled_on_import_fail_by_name_when_called():
    code = f"{COMPILES}wkv = load(name='wkv', sources=['a.cpp', 'a.cu'])\nrun = lambda: wkv.mix(1)"
    with pytest.raises(OdetError, match=r"wkv\.mix") as caught:
        as_users_code(code)["run"]()
    finding = caught.value.finding
    assert (finding.code, finding.where) == ("missing-extension", "paper.py:3")
    assert "paper.py:2 cannot compile it" in finding.remedy


def test_code_with_a_fallback_for_its_compiler_keeps_it():
    code = f"{COMPILES}try:\n    wkv = load('wkv', ['a.cu'])\nexcept Exception:\n    wkv = None"
    assert as_users_code(code)["wkv"] is None
