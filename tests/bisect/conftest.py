import pytest

from torchconform.cache import cache_folder


@pytest.fixture(scope="session")
def cache_with_kernels(tmp_path_factory):
    folder, kernels = tmp_path_factory.mktemp("cache"), cache_folder() / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    (folder / "kernels").symlink_to(kernels)
    return folder


@pytest.fixture
def shared_kernels(sandbox, cache_with_kernels, monkeypatch):
    """Use the other tests' kernels, so that Inductor's header is compiled once."""
    monkeypatch.setenv("TORCHCONFORM_CACHE", str(cache_with_kernels))


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    """Each test has its own folders, with awkward names, and can reach no index but a local one."""
    home = tmp_path / "my projet é"
    home.mkdir()
    monkeypatch.chdir(home)
    monkeypatch.setenv("TORCHCONFORM_CACHE", str(tmp_path / "caché dir"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    for name in ("TORCHCONFORM_NIGHTLY_INDEX", "UV_DEFAULT_INDEX"):
        monkeypatch.setenv(name, (tmp_path / "no-index").as_uri())
    for name in ("UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "TORCHCONFORM_ENVIRONMENTS_GB"):
        monkeypatch.delenv(name, raising=False)
    # Stale bytecode can only mislead a search where it is written.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.invalid")
    return home
