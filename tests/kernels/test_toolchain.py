"""Finding NVIDIA's compilers, and assembling with them."""

import pytest

from quantplan_kernels.compile import toolchain as module
from quantplan_kernels.compile.cuda import link

PTX = """
.version 8.0
.target {target}
.address_size 64
.visible .entry kernel() .maxntid 128, 1, 1 .minnctapersm 1 {{ {body} ret; }}
"""


def test_ptx_for_sm_90a_is_assembled_for_it():
    cubin = link(PTX.format(target="sm_90a", body="wgmma.fence.sync.aligned;"), 90)
    assert cubin.startswith(b"\x7fELF")


def test_a_failure_has_the_assemblers_log():
    with pytest.raises(RuntimeError, match=r"(?s)ptxas rejected.*wgmma.* not supported on .target 'sm_90'"):
        link(PTX.format(target="sm_90", body="wgmma.fence.sync.aligned;"), 90)


@pytest.mark.parametrize(
    ("nvvm", "ptxas"),
    [("cu13/lib", "cu13/bin"), ("cuda_nvcc/nvvm/lib64", "cuda_nvcc/bin"), ("alone/nvvm/lib64", "on_path")],
)
def test_the_assembler_beside_nvvm_goes_before_the_one_on_the_path(nvvm, ptxas, tmp_path, monkeypatch):
    for folder in ("cu13/bin", "cuda_nvcc/bin", "on_path"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "ptxas").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "on_path"))
    monkeypatch.setattr(module, "_nvvm", lambda: tmp_path / nvvm / "libnvvm.so")
    assert module.toolchain.__wrapped__().ptxas == tmp_path / ptxas / "ptxas"


@pytest.mark.parametrize("variable", ["PATH", "CUDA_HOME"])
def test_the_fingerprint_follows_the_toolkit_and_not_its_place(variable, tmp_path, monkeypatch):
    def fingerprint(name, content):
        (ptxas := tmp_path / name / "bin/ptxas").parent.mkdir(parents=True)
        ptxas.write_bytes(content)
        ptxas.chmod(0o755)
        monkeypatch.setenv(variable, str(ptxas.parent if variable == "PATH" else tmp_path / name))
        return module.toolkit_fingerprint.__wrapped__()

    for other in ("CUDA_PATH", "CUDA_HOME"):
        monkeypatch.delenv(other, raising=False)
    assert fingerprint("here", b"13.0") == fingerprint("there", b"13.0") != fingerprint("newer", b"13.1")
