pytest_plugins = ["torchconform.plugin"]
