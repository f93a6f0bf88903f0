/* A translation is made member by member, or whole when it is assigned. */
struct raw { uint16_t port; char name[8]; } raw;
typedef struct { int number; string text; int unset; } port_t;
typedef struct { port_t port; char name[4]; } service_t;

translator port_t < uint16_t p > {
	number = ntohs(p);
	text = lltostr(ntohs(p));
};

translator service_t < struct raw r > {
	port = xlate < port_t > (r.port);
	name = r.name;
};

service_t whole;

BEGIN
{
	raw.port = htons(443);
	raw.name = "web";
	printf("%s %s\n", xlate < service_t * > (raw)->port.text, xlate < service_t > (raw).name);
	whole = xlate < service_t > (raw);
	printf("%d %s %d %s\n", whole.port.number, whole.port.text, whole.port.unset, whole.name);
	printf("%d %d\n", curpsinfo->pr_pid == pid, curpsinfo->pr_fname == execname);
	exit(0);
}
