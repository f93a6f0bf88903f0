/* DTrace's process structures. Only the members that can be given a right value are translated. */

struct current_thread;

typedef struct psinfo {
	pid_t pr_pid;
	pid_t pr_ppid;
	uid_t pr_uid;
	gid_t pr_gid;
	string pr_fname;
	string pr_psargs;
	char pr_dmodel;
	taskid_t pr_taskid;
	projid_t pr_projid;
	zoneid_t pr_zoneid;
	int pr_flag, pr_nlwp, pr_argc;
	pid_t pr_pgid, pr_sid;
	uid_t pr_euid;
	gid_t pr_egid;
	uintptr_t pr_addr, pr_argv, pr_envp;
	size_t pr_size, pr_rssize;
	dev_t pr_ttydev;
	string pr_cmdline;
} psinfo_t;

translator psinfo_t < struct current_thread *none > {
	pr_pid = pid;
	pr_ppid = ppid;
	pr_uid = uid;
	pr_gid = gid;
	pr_euid = __pr_euid;
	pr_egid = __pr_egid;
	pr_pgid = __pr_pgid;
	pr_sid = __pr_sid;
	pr_nlwp = __pr_nlwp;
	pr_size = __pr_size;
	pr_rssize = __pr_rssize;
	pr_argc = __pr_argc;
	pr_argv = __pr_argv;
	pr_envp = __pr_argv + 8 * (__pr_argc + 1);
	pr_fname = execname;
	pr_psargs = execargs;
	pr_cmdline = __pr_cmdline();
	pr_dmodel = 2;
	pr_taskid = 0;
	pr_projid = 0;
	pr_zoneid = 0;
};

typedef struct lwpsinfo {
	id_t pr_lwpid;
	processorid_t pr_onpro;
	int pr_flag, pr_pri;
	uintptr_t pr_addr, pr_wchan;
	char pr_stype, pr_state, pr_sname, pr_nice;
	short pr_syscall;
	string pr_name, pr_status, pr_lock, pr_holdername;
	id_t pr_holder;
	int pr_deadlocked;
} lwpsinfo_t;

translator lwpsinfo_t < struct current_thread *none > {
	pr_lwpid = tid;
	pr_onpro = cpu;
	pr_name = __pr_name();
	pr_sname = strtoll(__pr_sname());
	pr_status = __pr_status();
	pr_lock = __pr_lock();
	pr_holder = strtoll(__pr_holder());
	pr_holdername = __pr_holdername();
	pr_deadlocked = strtoll(__pr_deadlocked());
};

typedef struct cpuinfo {
	processorid_t cpu_id;
} cpuinfo_t;

translator cpuinfo_t < struct current_thread *none > {
	cpu_id = cpu;
};

inline psinfo_t *curpsinfo = xlate < struct psinfo * > (0);
inline lwpsinfo_t *curlwpsinfo = xlate < struct lwpsinfo * > (0);
inline cpuinfo_t *curcpu = xlate < struct cpuinfo * > (0);
inline string zonename = "global";
