"""Tests code in the same Lua library that slurmctld uses."""

import ctypes
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from slurm_plugins.slurm import local
from slurm_plugins.slurm.conf_files import SlurmConf


class Lua:
    """The Lua library that Slurm's job_submit plugin is linked to."""

    def __init__(self, conf: SlurmConf) -> None:
        """If the plugin names no library, nothing can be tried, and nothing is found wrong."""
        self._library: ctypes.CDLL | None = None
        self._plugin = plugin = local.plugin_file(conf, "job_submit_lua.so")
        if plugin:
            with suppress(OSError):
                linked = subprocess.run(["ldd", plugin], capture_output=True, text=True).stdout
                if found := re.search(r"liblua\S* => (/\S+)", linked):
                    self._library = ctypes.CDLL(found[1], ctypes.RTLD_GLOBAL)

    def lack(self) -> tuple[str, str] | None:
        """What is missing for our hook to run, and how to get it."""
        if not self._plugin:
            way_out = "install Slurm's Lua plugins, or build Slurm with Lua's headers present"
            return "this Slurm has no job_submit_lua.so", way_out
        if why := self._error_in('require("socket"); require("socket.unix")'):
            way_out = "install lua-socket, for the Lua that Slurm is linked to"
            return f"Slurm's Lua has no sockets ({why})", way_out
        return None

    def why_not_compiled(self, script: Path) -> str | None:
        """Compiles the script without running it."""
        return self._error_in(
            f"local _, why = loadfile([==[{script}]==]); if why then error(why, 0) end"
        )

    def _error_in(self, code: str) -> str | None:
        if not (lua := self._library):
            return None
        lua.luaL_newstate.restype, lua.lua_tolstring.restype = ctypes.c_void_p, ctypes.c_char_p
        call = lua.lua_pcallk if hasattr(lua, "lua_pcallk") else lua.lua_pcall  # from 5.2; in 5.1
        state = ctypes.c_void_p(lua.luaL_newstate())
        try:
            lua.luaL_openlibs(state)
            if not (lua.luaL_loadstring(state, code.encode()) or call(state, 0, 0, 0, None, None)):
                return None
            error: str = lua.lua_tolstring(state, -1, None).decode(errors="replace")
            return re.sub(r"^\[string .*?\]:\d+: ", "", error).partition("\n")[0].rstrip(":")
        finally:
            lua.lua_close(state)
