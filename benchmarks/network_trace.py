"""Every address that a command and its descendants bind to or reach for. It needs strace.

python benchmarks/network_trace.py backfire run
python benchmarks/network_trace.py backfire run --engine ray

It exits with 1 if the command fails, leaves loopback, listens on a wildcard or looks up a name.
"""

import ipaddress
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

CALL = re.compile(r"^\d+ +(bind|connect|sendto|sendmsg|sendmmsg)\(")
INTERNET = re.compile(r'sin6?_port=htons\((\d+)\)[^}]*?"([\da-f.:]+)"')
RESOLVERS = ("/run/systemd/resolve", "avahi")  # a local service that would ask for us
DNS = "53"


def is_loopback(text: str) -> bool:
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with TemporaryDirectory() as scratch:
        log = Path(scratch, "trace")
        strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=network", "-o", str(log)]
        status = subprocess.run([*strace, *sys.argv[1:]], stdout=subprocess.DEVNULL).returncode
        lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    seen, faults = Counter[tuple[str, str]](), []
    for line in lines:
        if call := CALL.match(line):
            for port, address in INTERNET.findall(line):
                seen[call[1], address] += 1
                if port == DNS or not is_loopback(address):
                    faults.append(line)
            if any(resolver in line for resolver in RESOLVERS):
                faults.append(line)
    print(f"{len(lines)} lines traced; the command's exit status was {status}")
    for (call, address), count in sorted(seen.items()):
        print(f"{count:6} {call:9}{address}")
    print(*faults or ["Nothing went beyond loopback."], sep="\n")
    sys.exit(bool(faults or status))


if __name__ == "__main__":
    main()
