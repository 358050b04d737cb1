# The Mandarin sentences that synthesise.py speaks. A language model wrote the patterns and words.
# In a pattern, a name in Latin letters stands for any entry of that list under `words`.
patterns:
  - person future 去 place
  - person past 去 了 place
  - person future 坐 vehicle 去 city
  - person past 从 city 回来 了
  - person 想 买 count 斤 fruit
  - person past 买 了 count 斤 vegetable
  - person 最 喜欢 吃 dish
  - person 每天 daytime 都 喝 drink
  - person 正在 room 里 pastime
  - person 周末 经常 sport
  - person 的 thing 在 furniture 上
  - person 把 thing 忘 在 place 了
  - person 穿 着 colour 的 garment
  - person 养 了 count 只 animal
  - person 在 city 当 job
  - person 已经 学 了 count 年 subject
  - person 觉得 subject 很 opinion
  - person 今天 看起来 degree mood
  - city day 可能 weather
  - city 的 season degree climate
  - 请 帮 我 把 appliance switch
  - 请问 去 place 怎么 走
  - 这 家 店 的 dish degree taste
  - 这里 的 fruit 每 斤 price 块 钱
  - 开往 city 的 火车 hour 点 出发
  - 我们 day hour 点 在 place 见面
  - place 离 这里 大约 price 公里
  - city 的 indicator trend 了 百分之 price

words:
  person: [我, 他, 我们, 他们, 爸爸, 妈妈, 哥哥, 姐姐, 弟弟, 妹妹, 爷爷, 奶奶, 叔叔, 阿姨,
           王 老师, 李 先生, 张 经理, 刘 教授, 陈 女士, 小 赵, 老 孙, 我 的 朋友, 我 的 同事, 那 位 邻居]
  future: [明天, 后天, 今晚, 下 个 月, 下 星期, 打算, 准备, 马上 要]
  past: [昨天, 前天, 刚才, 上 个 月, 上 星期]
  day: [今天, 明天, 后天, 星期一, 星期二, 星期三, 星期四, 星期五, 星期六, 星期日]
  daytime: [早上, 上午, 中午, 下午, 晚上]
  hour: [六, 七, 八, 九, 十, 十一, 十二, 两, 三, 四, 五]
  count: [两, 三, 四, 五, 六, 七, 八]
  price: [三, 四, 五, 六, 七, 八, 九, 十, 十二, 十五, 二十]
  city: [北京, 上海, 广州, 深圳, 天津, 南京, 杭州, 武汉, 西安, 成都, 重庆, 长沙,
         青岛, 昆明, 苏州, 厦门, 沈阳, 合肥, 郑州, 桂林]
  place: [学校, 医院, 银行, 超市, 公园, 机场, 邮局, 饭馆, 酒店, 工厂, 图书馆, 博物馆, 火车站,
          电影院, 动物园, 体育场, 办公室, 派出所]
  vehicle: [飞机, 火车, 高铁, 汽车, 大巴, 出租车]
  fruit: [苹果, 香蕉, 葡萄, 西瓜, 草莓, 橘子, 樱桃, 芒果, 荔枝, 菠萝]
  vegetable: [白菜, 土豆, 黄瓜, 茄子, 辣椒, 洋葱, 蘑菇, 玉米, 番茄]
  dish: [饺子, 面条, 包子, 烤鸭, 火锅, 炒饭, 蛋糕, 豆腐, 红烧肉, 清蒸鱼, 糖醋 排骨]
  drink: [牛奶, 咖啡, 绿茶, 豆浆, 果汁, 开水]
  taste: [好吃, 便宜, 贵, 有名, 受 欢迎]
  room: [房间, 客厅, 卧室, 书房, 院子]
  pastime: [看 报纸, 听 音乐, 写 信, 睡觉, 唱歌, 画画, 下棋, 聊天, 休息, 读 小说, 玩 游戏]
  sport: [跑步, 游泳, 爬山, 跳舞, 钓鱼, 散步, 打 篮球, 踢 足球, 打 羽毛球, 骑 自行车]
  thing: [手机, 钥匙, 钱包, 眼镜, 雨伞, 护照, 词典, 铅笔, 帽子, 手表, 地图]
  furniture: [桌子, 椅子, 沙发, 床, 书架, 窗台]
  colour: [红色, 黄色, 蓝色, 绿色, 白色, 黑色, 灰色, 紫色]
  garment: [衬衫, 外套, 毛衣, 裤子, 皮鞋, 袜子]
  animal: [猫, 狗, 兔子, 鸟, 鸡, 羊, 乌龟]
  job: [医生, 护士, 司机, 记者, 律师, 警察, 导游, 厨师, 演员, 工程师]
  subject: [英语, 法语, 数学, 物理, 化学, 历史, 经济, 钢琴, 书法]
  opinion: [难, 容易, 重要, 有趣, 简单, 复杂]
  degree: [很, 非常, 特别, 比较]
  mood: [高兴, 累, 忙, 紧张, 轻松, 着急, 满意]
  weather: [下雨, 下雪, 刮风, 降温, 有 雾, 打雷, 是 晴天, 是 阴天]
  season: [春天, 夏天, 秋天, 冬天]
  climate: [舒服, 潮湿, 干燥, 美丽, 短]
  appliance: [电视, 电脑, 空调, 灯, 门, 窗户, 冰箱, 收音机]
  switch: [打开, 关上, 修 好, 擦 干净]
  indicator: [房价, 人口, 工资, 游客 数量, 粮食 产量, 企业 利润, 居民 收入, 出口 总额]
  trend: [增长, 下降]

# espeak-ng gives most characters one reading in every word. It gets these words as pinyin.
readings:
  银行: yin2 hang2
  便宜: pian2 yi5
  厦门: xia4 men2
  地图: di4 tu2
  增长: zeng1 zhang3
  大巴: da4 ba1
  弟弟: di4 di5
  成都: cheng2 du1
  欢迎: huan1 ying2
  爷爷: ye2 ye5
  番茄: fan1 qie2
  茄子: qie2 zi5
  着急: zhao2 ji2
  睡觉: shui4 jiao4
  空调: kong1 tiao2
  重庆: chong2 qing4
  音乐: yin1 yue4
