"""Lines that healthy hosts log, and lines that a tenant can make a kernel log."""

NOISY_HOST = [
    ["NVRM: GPU3 kbifCacheVFInfo_GB100: Unable to read NV_PF0_INITIAL_AND_TOTAL_VFS"],
    ["NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  570.133.20  Release Build"],
    ["NVRM: nvCheckOkFailedNoLog: Check failed: Out of memory [NV_ERR_NO_MEMORY] (0x00000051) returned from _alloc"],
    ["nvidia: module verification failed: signature and/or required key missing - tainting kernel"],
    ["nvidia-nvswitch0: open (major=508)", "nvidia-uvm: Loaded the UVM driver, major device number 506."],
    ["mlx5_core 0000:1c:00.0: wait_fw_init:316:(pid 9): Waiting for FW initialization, timeout abort in 100s"],
    ["mlx5_core 0000:1c:00.0: mlx5_cmd_out_err:808:(pid 7): ACCESS_REG(0x805) op_mod(0x1) failed, status bad operation"],
    [
        "mlx5_core 0000:1c:00.0: 126.024 Gb/s available PCIe bandwidth, limited by 16.0 GT/s PCIe x8 link at "
        "0000:1b:02.0 (capable of 252.048 Gb/s with 16.0 GT/s PCIe x16 link)"
    ],
    ["mlx5_core 0000:1c:00.1 eth5: Link down", "mlx5_core 0000:1c:00.0 eth4: Link up"],
    ["EDAC MC0: 2 CE memory read error on DIMM_A1 (channel:0 slot:0 page:0x12 offset:0x0 grain:32 syndrome:0x0)"],
    ["mce: [Hardware Error]: Machine check events logged", "{2}[Hardware Error]: event severity: corrected"],
    ["nvme nvme0: I/O 512 QID 9 timeout, completion polled"],
    ["I/O error, dev loop4, sector 0 op 0x0:(READ)", "EXT4-fs (rbd0): Remounting filesystem read-only"],
    ["python[811]: segfault at 8 ip 00007f0000001000 sp 00007ffc00000000 error 4 in libcuda.so.1[7f0000000000+1000]"],
    [
        "INFO: task loader:77 blocked for more than 491 seconds.",
        "Call Trace:",
        " ? os_acquire_mutex+0x10/0x40 [nvidia]",
        " rpc_wait_bit_killable+0x11/0x80 [sunrpc]",
        " os_lock_user_pages+0x90/0x1a0 [nvidia]",
        " </TASK>",
    ],
    ["watchdog: BUG: soft lockup - CPU#3 stuck for 90s! [kswapd0:2]", "Modules linked in: nvidia(POE) mlx5_core", "</TASK>"],
    ["WARNING: CPU: 1 PID: 5 at nv.c:5039 nvidia_dev_put+0xb1/0xc0 [nvidia]", "RIP: 0010:nvidia_dev_put+0xb1/0xc0 [nvidia]"],
]  # fmt: skip
SEGFAULT = "[4]: segfault at 0 ip 1 sp 2 error 4 in "
TENANTS = [
    [f"EDAC MC0: 1 UE {SEGFAULT}memory read error on DIMM[0+1]"],
    [f"MCE: Killing x{SEGFAULT}x due to hardware memory corruption[0+1]"],
    [f"NVRM: f: {SEGFAULT}[NV_ERR_RESET_REQUIRED]", f"NVRM: f: {SEGFAULT}requiring os reboot"],
    ["Oops: invoked oom-killer: gfp_mask=0xcc0", f"a+0x1/0x1 [efa {SEGFAULT}x"],
    ["XFS (nvme0n1):  invoked oom-killer: shutting down filesystem"],
    ["NVRM: API mismatch: the client has the version \\x0aNVRM: Xid (PCI:0000:2a:00): 79, x, but"],
    ["XFS (dm-9): Log I/O Error (0x2) detected. Shutting down filesystem", "block nvme7n1: no available path - failing I/O"],
]  # fmt: skip
