//! Every built-in command of Redis 6.0 to 8 and of Valkey, by class.
//!
//! A subcommand that is not listed has its parent's class.

use super::Channels::{Pattern, Plain, Shard};
use super::Class::{self, *};
use super::Traits;

#[rustfmt::skip]
pub(super) const GROUPS: &[(Class, &str)] = &[
    // PFCOUNT and TOUCH update only a cache and an access time.
    (Read, "get mget exists ttl pttl type strlen getrange substr getbit bitcount bitfield_ro bitpos
        dbsize digest dump expiretime pexpiretime keys lcs stralgo lolwut object pfcount randomkey
        sort_ro touch
        geodist geohash geopos georadius_ro georadiusbymember_ro geosearch
        hexists hexpiretime hget hgetall hkeys hlen hmget hpexpiretime hpttl hrandfield hstrlen
        httl hvals
        lindex llen lpos lrange
        scard sdiff sinter sintercard sismember smembers smismember srandmember sunion
        zcard zcount zdiff zinter zintercard zlexcount zmscore zrandmember zrange zrangebylex
        zrangebyscore zrank zrevrange zrevrangebylex zrevrangebyscore zrevrank zscore zunion
        xinfo xlen xpending xrange xrevrange
        vcard vdim vemb vgetattr vinfo vismember vlinks vrandmember vrange vsim
        arcount arget argetrange argrep arinfo arlastitems arlen armget arnext arop arscan
        ping echo time lastsave command pubsub memory latency slowlog commandlog
        asking clusterscan
        acl|cat acl|dryrun acl|genpass acl|getuser acl|help acl|list acl|users acl|whoami
        client|getname client|help config|get config|help
        cluster|info cluster|keyslot cluster|nodes cluster|shards cluster|slots
        function|dump function|help function|list module|help module|list
        script|help script|show xgroup|help"),
    (Role, "info role"),
    // Many clients send this in every handshake, and open-source servers reject it.
    (Read, "client|maint_notifications"),
    (Write, "set setex psetex setnx mset msetex msetnx append setrange setbit bitfield bitop
        incr incrby incrbyfloat increx decr decrby getdel getex getset
        del delex delifeq unlink copy move rename renamenx restore restore-asking sort swapdb
        expire expireat pexpire pexpireat persist
        geoadd georadius georadiusbymember geosearchstore pfadd pfdebug pfmerge
        hdel hexpire hexpireat hgetdel hgetex hincrby hincrbyfloat hmset hpersist hpexpire
        hpexpireat hset hsetex hsetnx
        linsert lmove lmpop lpop lpush lpushx lrem lset ltrim rpop rpoplpush rpush rpushx
        sadd sdiffstore sinterstore smove spop srem sunionstore
        zadd zdiffstore zincrby zinterstore zmpop zpopmax zpopmin zrangestore zrem zremrangebylex
        zremrangebyrank zremrangebyscore zunionstore
        xack xackdel xadd xautoclaim xcfgset xclaim xdel xdelex xgroup xidmprecord xnack xsetid
        xtrim
        vadd vrem vsetattr
        ardel ardelrange arinsert armset arring arseek arset
        bgrewriteaof bgsave cluster config function hotkeys trimslots
        commandlog|reset latency|reset memory|purge slowlog|reset"),
    (Publish, "publish spublish"),
    (Script { body: true, writes: true }, "eval"),
    (Script { body: true, writes: false }, "eval_ro"),
    (Script { body: false, writes: true }, "evalsha fcall"),
    (Script { body: false, writes: false }, "evalsha_ro fcall_ro script|exists"),
    (ScriptLoad, "script|load"),
    (ScriptFlush, "script|flush"),
    (Scan { cursor: 1 }, "scan"),
    (Scan { cursor: 2 }, "hscan sscan zscan"),
    (Admin, "acl debug failover flushall flushdb migrate module pfselftest replicaof save slaveof"),
    (Remedy, "script|kill function|kill function|stats shutdown client|pause client|unpause"),
    (Pop { timeout_first: false }, "blpop brpop brpoplpush blmove bzpopmax bzpopmin"),
    (Pop { timeout_first: true }, "blmpop bzmpop"),
    (StreamRead { group: false }, "xread"),
    (StreamRead { group: true }, "xreadgroup"),
    (Wait, "wait waitaof"),
    (Multi, "multi"),
    (Exec, "exec"),
    (Discard, "discard"),
    (Watch, "watch"),
    (Unwatch, "unwatch"),
    (Subscribe(Plain), "subscribe"),
    (Subscribe(Pattern), "psubscribe"),
    (Subscribe(Shard), "ssubscribe"),
    (Unsubscribe(Plain), "unsubscribe"),
    (Unsubscribe(Pattern), "punsubscribe"),
    (Unsubscribe(Shard), "sunsubscribe"),
    (Monitor, "monitor"),
    (Auth, "auth"),
    (Hello, "hello"),
    (Select, "select"),
    (Reset, "reset"),
    (Quit, "quit"),
    (SetInfo, "client|setinfo"),
    (Setting, "client|setname client|no-evict client|no-touch client|capa client|import-source
        readonly readwrite"),
    (Tracking, "client|tracking"),
    (Caching, "client|caching"),
    (Reply, "client|reply"),
    (Describe, "client|id client|info client|list client|getredir client|trackinginfo"),
    (Kill, "client|kill"),
    (Unblock, "client|unblock"),
    (Tunnel, "sync psync replconf script|debug"),
    (Fragile, "himport"),
    (Http, "post host:"),
    (Unknown, "client script"),
];

#[rustfmt::skip]
pub(super) const TRAITS: &[(Traits, &str)] = &[
    (Traits::RETURNS_DATA, "getdel getex getset sort georadius georadiusbymember pfdebug hgetdel hgetex
        lmove lmpop lpop rpop rpoplpush spop zmpop zpopmax zpopmin xautoclaim xclaim
        cluster function hotkeys"),
    (Traits::MAY_RETURN_DATA, "set"),
    (Traits::CALLS_FUNCTION, "fcall"),
    (Traits::STOPS_SERVER, "shutdown"),
    (Traits::WAITS_FOR_AOF, "waitaof"),
    (Traits::KEEPS_CACHING, "client"),
];
