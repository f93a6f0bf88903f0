/* Byte order and network addresses. */
BEGIN
{
	printf("%x %x %x\n", htons(0x1234), ntohl(0x12345678), htonll(1));
	this->four = (ipaddr_t *)alloca(4);
	*this->four = htonl(0xc0000201);
	this->six = (struct in6_addr *)alloca(sizeof (struct in6_addr));
	this->six->s6_addr[15] = 1;
	printf("%s %s %s\n", inet_ntoa(this->four), inet_ntoa6(this->six), inet_ntop(AF_INET, this->four));
	this->six->s6_addr[10] = this->six->s6_addr[11] = 0xff;
	this->six->s6_addr[12] = 127;
	printf("%s %s %s\n", inet_ntoa6(this->six), inet_ntoa6(this->six, 1), inet_ntop(AF_INET6, this->six));
	exit(0);
}
