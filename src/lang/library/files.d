/* DTrace's `fds[]`, with more members for sockets. The checker looks for `__fds` where a script has no `fds` of its own. */

typedef struct fileinfo {
	string fi_name, fi_dirname, fi_pathname;
	offset_t fi_offset;
	string fi_fs, fi_mount;
	int fi_oflags;
	string fi_protocol, fi_local, fi_remote, fi_peer;
} fileinfo_t;

translator fileinfo_t < int fd > {
	fi_name = __fi_name(fd);
	fi_dirname = __fi_dirname(fd);
	fi_pathname = __fi_pathname(fd);
	fi_offset = strtoll(__fi_offset(fd));
	fi_fs = __fi_fs(fd);
	fi_mount = __fi_mount(fd);
	fi_oflags = strtoll(__fi_oflags(fd));
	fi_protocol = __fi_protocol(fd);
	fi_local = __fi_local(fd);
	fi_remote = __fi_remote(fd);
	fi_peer = __fi_peer(fd);
};

inline fileinfo_t __fds[int fd] = xlate < struct fileinfo > (fd);
