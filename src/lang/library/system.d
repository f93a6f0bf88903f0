/* Types of the C library that scripts use without including its headers. */

typedef char *caddr_t;

struct in_addr {
	in_addr_t s_addr;
};

typedef struct in6_addr {
	union {
		uint8_t s6_addr[16];
		union {
			uint8_t u6_addr8[16];
			uint16_t u6_addr16[8];
			uint32_t u6_addr32[4];
		} in6_u;
	};
} in6_addr_t;

typedef struct timespec {
	time_t tv_sec;
	long tv_nsec;
} timespec_t;

struct timeval {
	time_t tv_sec;
	suseconds_t tv_usec;
};
