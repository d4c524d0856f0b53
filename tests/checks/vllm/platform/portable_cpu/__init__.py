def name():
    return "portable_cpu.platform.PortableCpu"
